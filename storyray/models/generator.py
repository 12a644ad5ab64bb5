"""What decoding, rollouts and training need from a generator."""

from dataclasses import dataclass
from typing import Protocol, Self

from torch import Tensor

NEVER = -1e4
"""A score whose exponent is exactly 0, yet which keeps sums and gradients finite."""


@dataclass(frozen=True)
class DecoderOutput:
    """Logits in factored form, so that the V-wide product can be made a tile at a time.

    The logits are `features` through the output layer, with `boosts` added at `boosted`.
    """

    features: Tensor  # [N, E]
    boosted: Tensor  # [N, S] token ids; S is 0 for a generator that does not copy
    boosts: Tensor  # [N, S]

    def __getitem__(self, rows: Tensor | slice) -> "DecoderOutput":
        return DecoderOutput(self.features[rows], self.boosted[rows], self.boosts[rows])


class DecoderState(Protocol):
    """N partly written endings, in the order of their contexts. Contexts are never copied."""

    def step(self, tokens: Tensor) -> tuple[Self, DecoderOutput]:
        """Appends `tokens` [N] and predicts what follows."""

    def select(self, rows: Tensor) -> Self:
        """Keeps, repeats or drops rows.

        `rows` is [N], or [B, K] to promise K rows for every context, which spares a GPU from
        counting them.
        """


class Generator(Protocol):
    """p(ending | context), equation 1 of Li et al. (2018)."""

    cache_per_token: int
    """What each token adds to a row of a state. 0 promises states whose shapes are known ahead."""

    @property
    def output_layer(self) -> tuple[Tensor, Tensor]:
        """The weight [V, E] and bias [V] that turn features into logits."""

    def prepare_for_inference(self) -> None:
        """Says that it will only infer, with the weights that it has now, until the next call."""

    def encode(self, contexts: Tensor) -> DecoderState:
        """One row for each of `contexts` [B, S], ready for START."""

    def teacher_forced(
        self, contexts: Tensor, endings: Tensor, rng_keys: Tensor | None = None
    ) -> DecoderOutput:
        """Predicts every token of `endings` [B, T] from those before it, in B x T rows.

        `rng_keys` [B] turns dropout on and seeds it. A generator that reads and writes with one
        network also takes the stories of `as_one_text` as endings, after contexts of width 0.
        """
