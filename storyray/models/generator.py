"""The interface that the LSTM and the pretrained generators share."""

from dataclasses import dataclass
from typing import Protocol, Self

from torch import Tensor

NEVER = -1e4
"""The logit of a masked token. Its probability is exactly 0, yet sums and gradients stay finite."""


@dataclass(frozen=True)
class DecoderOutput:
    """A decoder's output before the LM head, so that logits can be made a few rows at a time.

    The logits are `features` through the output layer, plus `copy_logits` at `copy_tokens`.
    """

    features: Tensor  # [N, E]
    copy_tokens: Tensor  # [N, S] token ids; S is 0 for a generator that does not copy
    copy_logits: Tensor  # [N, S]

    def __getitem__(self, rows: Tensor | slice) -> "DecoderOutput":
        return DecoderOutput(self.features[rows], self.copy_tokens[rows], self.copy_logits[rows])


class DecoderState(Protocol):
    """The state of N unfinished endings, sorted by context. Rows share their context's encoding."""

    def step(self, tokens: Tensor) -> tuple[Self, DecoderOutput]:
        """Appends `tokens` [N] and predicts what follows."""

    def select(self, rows: Tensor) -> Self:
        """Keeps, repeats or drops rows, as reordering a KV cache does.

        `rows` is [N], or [B, K] if every context has K rows, which saves a GPU from counting them.
        """


class Generator(Protocol):
    """A model of p(ending | context), equation 1 of Li et al. (2018)."""

    cache_per_token: int
    """The elements that a token adds to a row's KV cache. With 0, a state's shapes are static."""

    @property
    def output_layer(self) -> tuple[Tensor, Tensor]:
        """The weight [V, E] and bias [V] that turn features into logits."""

    def prepare_for_inference(self) -> None:
        """Optimises the current weights for inference. Call it again whenever they change."""

    def encode(self, contexts: Tensor) -> DecoderState:
        """Prefills `contexts` [B, S]. The state has a row for each, whose first token is START."""

    def teacher_forced(
        self, contexts: Tensor, endings: Tensor, rng_keys: Tensor | None = None
    ) -> DecoderOutput:
        """Predicts every token of `endings` [B, T] from those before it, in B x T rows.

        `rng_keys` [B] turns dropout on and seeds it. A decoder-only generator also takes the
        stories of `as_one_text` as endings, after contexts of width 0.
        """
