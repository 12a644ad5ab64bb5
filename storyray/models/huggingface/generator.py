"""A causal language model as the generator.

The model reads plain prose after its opening token, as it did in pre-training and will in anyone
else's code. So END and START take no place in its text. After a sentence it predicts both END, as
its own closing token, and how a next sentence would begin, since a policy bans END after END.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from storyray.data.tokens import (
    END,
    FIRST_WORD,
    PAD,
    START,
    is_word,
    join,
    positions_after,
    previous_tokens,
)
from storyray.errors import StoryrayError
from storyray.models.generator import NEVER, DecoderOutput, DecoderState
from storyray.models.hardware import packed_dense
from storyray.models.huggingface.kv_cache import (
    IMPLEMENTATION,
    KeyValues,
    PrefillLayout,
    TreeKVCache,
)
from storyray.models.huggingface.loading import max_positions
from storyray.models.row_groups import RowGroups

_USUAL_ROWS = 64


@dataclass(frozen=True)
class SpecialTokens:
    """In the model's own ids, which are storyray's less FIRST_WORD."""

    vocabulary: int
    opening: int
    closing: int
    unwritten: list[int]
    """Tokens that no story has: markers, and those with a line break or another control code."""


@dataclass(frozen=True)
class BaseModelRef:
    """Where the weights came from. A LoRA run holds only its adapters, and needs these again."""

    name: str
    revision: str | None
    digest: str
    lora_rank: int | None


@dataclass(frozen=True)
class ModelInputs:
    ids: Tensor  # [N, L], the model's own, padded on the right
    places: Tensor  # [N, given tokens], where the model stands after each token that was given

    @property
    def lengths(self) -> Tensor:
        return self.places[:, -1] + 1


class Transformer(nn.Module):
    """It tries its model out as it is made, since a wrong guess here would give no error."""

    unwritten: Tensor

    def __init__(self, model: Any, special_tokens: SpecialTokens, origin: BaseModelRef) -> None:
        super().__init__()
        self.model, self.special_tokens, self.origin = model, special_tokens, origin
        unwritten = torch.zeros(special_tokens.vocabulary, dtype=torch.bool)
        unwritten[special_tokens.unwritten] = True
        self.register_buffer("unwritten", F.pad(unwritten, (FIRST_WORD, 0)), persistent=False)
        self.max_positions: int = max_positions(model.config)
        """The most tokens that the model has positions for."""
        self.forks, self.cache_per_token, self._scale = False, 1, 1.0
        self._fit_output_layer()
        self._try_forking()
        model.get_output_embeddings().unrounded = True  # samplers centre it first, and then round

    @property
    def output_layer(self) -> tuple[Tensor, Tensor]:
        """The model's own, less its mean row. That moves all of a token's logits alike, to near
        zero: GPT-2's lie near -60, where bfloat16 cannot tell them apart."""
        head, device = self.model.get_output_embeddings(), self.unwritten.device
        # A special token may lie beyond the layer's rows. It is never written.
        own = torch.arange(self.special_tokens.vocabulary, device=device).clamp(
            max=len(head.weight) - 1
        )
        rows = F.pad(own, (FIRST_WORD, 0), value=self.special_tokens.closing)
        bias = head.weight.new_zeros(len(rows)) if head.bias is None else head.bias[rows]
        weight = head.weight.index_select(0, rows).sub_(head.weight.detach().mean(0))
        bias = (self._scale * bias).masked_fill(self.unwritten, NEVER)
        return weight.to(self._dtype), bias.to(self._dtype)

    @property
    def _dtype(self) -> Any:
        return self.model.get_input_embeddings().weight.dtype

    @property
    def _body(self) -> Any:
        """The model without its output layer. Llama 4 gives itself as its `base_model`."""
        return self.model.model if self.model.base_model is self.model else self.model.base_model

    def encode(self, contexts: Tensor) -> DecoderState:
        if not self.forks:
            return UncachedState(self, contexts, contexts[:, :0])
        distinct, context = contexts.unique_consecutive(dim=0, return_inverse=True)
        prose = self._prose(join(distinct, distinct.new_full((len(distinct), 1), START)))
        shared: list[KeyValues] = []
        row = torch.arange(len(distinct), device=contexts.device)
        last = self._read_texts(prose, row, 0 * row, prose.places[:, -1:], shared)[:, 0]
        row_groups = RowGroups.of(len(distinct), context)
        return CachedState(
            self, TreeKVCache(shared, prose.lengths, row_groups, contexts[:, :0]), last
        )

    def teacher_forced(
        self, contexts: Tensor, endings: Tensor, rng_keys: Tensor | None = None
    ) -> DecoderOutput:
        prose = self._prose(join(contexts, previous_tokens(endings)))
        wanted = prose.places.gather(1, positions_after(contexts, endings.shape[1]))
        if not self.forks:
            hidden = self._body(input_ids=prose.ids, use_cache=False).last_hidden_state
            return self.decoded(hidden[torch.arange(len(hidden))[:, None], wanted].flatten(0, 1))
        row = torch.arange(len(contexts), device=contexts.device)
        fresh = F.pad((contexts[1:] != contexts[:-1]).any(1), (1, 0), value=True)
        first = (row * fresh).cummax(0).values
        hidden = self._read_texts(prose, first, wanted[:, 0] + 1, wanted)
        return self.decoded(hidden.flatten(0, 1))

    @torch.no_grad()
    def prepare_for_inference(self) -> None:
        """Adds each adapter into a copy of its layer's weight, which saves a third of the time."""
        for module in self.model.modules():
            # The adapters of experts and routers wrap other modules, and are applied in each pass.
            if not isinstance(getattr(module, "base_layer", None), nn.Linear | Conv1D):
                continue
            weight = module.base_layer.weight + module.get_delta_weight("default")
            weight = weight.T.contiguous() if module.fan_in_fan_out else weight
            module.forward = packed_dense(weight, module.base_layer.bias, _USUAL_ROWS)

    def run(self, ids: Tensor, positions: Tensor, layout: PrefillLayout | TreeKVCache) -> Tensor:
        """The last hidden state [M, E] of each of `ids` [M]."""
        hidden: Tensor = self._body(
            input_ids=ids[None],
            position_ids=positions[None].clamp(max=self.max_positions - 1),
            attention_mask=torch.ones_like(ids[None]),
            use_cache=False,
            layout=layout,
        ).last_hidden_state[0]
        return hidden

    def decoded(self, hidden: Tensor) -> DecoderOutput:
        hidden = hidden.to(self._dtype)  # Mamba's is float32
        return DecoderOutput(hidden * self._scale, hidden[:, :0].detach().long(), hidden[:, :0])

    def _prose(self, tokens: Tensor) -> ModelInputs:
        """A START before any word is the opening token. So an ending with no context follows two
        of those, and p(ending) is not mistaken for the chance that a story begins so."""
        words = is_word(tokens)
        kept = words | ((tokens == START) & (words.cumsum(1) == 0))
        places = kept.cumsum(1) - 1
        ids = tokens.new_full((len(tokens), int(places.max()) + 1), self.special_tokens.opening)
        ids[words.nonzero()[:, 0], places[words]] = tokens[words] - FIRST_WORD
        return ModelInputs(ids, places)

    def _read_texts(
        self,
        prose: ModelInputs,
        first: Tensor,
        shared: Tensor,
        wanted: Tensor,
        kept: list[KeyValues] | None = None,
    ) -> Tensor:
        """Hidden states at the places `wanted` [N, K]. A row takes its opening `shared` [N]
        tokens from row `first` [N]."""
        row, column = (torch.arange(size, device=first.device) for size in prose.ids.shape)
        borrowed = (column < shared[:, None]) & (first != row)[:, None]
        owned = (column < prose.lengths[:, None]) & ~borrowed
        tokens = owned.flatten().cumsum(0).view_as(owned) - 1
        tokens = torch.where(borrowed, tokens[first], tokens)
        cells = owned.flatten().nonzero()[:, 0]
        hidden = self.run(prose.ids[owned], cells % len(column), PrefillLayout(tokens, cells, kept))
        return F.embedding(tokens.gather(1, wanted), hidden)

    @torch.no_grad()
    def _fit_output_layer(self) -> None:
        """Some families scale their logits, each under its own name for the factor."""
        ids = torch.tensor([[5, 1, 4, 2], [5, 1, 4, 3]]) % self.special_tokens.vocabulary
        logits = self.model(input_ids=ids, use_cache=False).logits
        if not _agree(logits[0, :-1], logits[1, :-1], 1e-5):
            raise StoryrayError(
                f"{self.origin.name} is not a causal language model: it reads ahead. Choose "
                "one that writes from left to right, such as HuggingFaceTB/SmolLM2-135M."
            )
        head = self.model.get_output_embeddings()
        hidden = self._body(input_ids=ids, use_cache=False).last_hidden_state
        fits = isinstance(head, nn.Linear) and head.in_features == hidden.shape[2]
        plain = head(hidden).double() if fits else torch.ones_like(logits).double()
        self._scale = float((plain * logits).sum() / plain.square().sum())
        if not _agree(self._scale * plain.float(), logits, 1e-4):
            raise StoryrayError(
                f"{self.origin.name} cannot be the generator: its logits are not a linear function "
                "of its last hidden state, as when they are soft-capped. Choose a model of "
                "another family."
            )

    @torch.no_grad()
    def _try_forking(self) -> None:
        """Recurrent layers, or an attention that cannot be replaced, leave a model to re-read."""
        a, b, c = (FIRST_WORD + n % self.special_tokens.vocabulary for n in (5, 1, 4))
        contexts = torch.tensor([[START, a, b, c, END], [START, c, END, PAD, PAD]])
        endings = torch.tensor([[b, a, END], [a, c, END]])
        expected = self.teacher_forced(contexts, endings).features
        self.forks, self.model.config._attn_implementation = True, IMPLEMENTATION
        # Llama 4 attends by a token's place in the row, which only a very long text would show.
        chunked = getattr(self.model.config.get_text_config(), "attention_chunk_size", None)
        try:
            state = self.encode(contexts)
            for tokens in previous_tokens(endings).T:
                state, stepped = state.step(tokens)
            self.forks = (
                not chunked
                and _agree(stepped.features, expected[2::3], 1e-3)
                and _agree(self.teacher_forced(contexts, endings).features, expected, 1e-3)
            )
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
            self.forks = False
        if self.forks:
            assert isinstance(state, CachedState)
            layers = state.forks.shared
            self.cache_per_token = sum(
                x[0, :, 0].numel() for c in layers for x in (c.keys, c.values)
            )
        else:
            self.model.config._attn_implementation = "eager"
            self.cache_per_token = 64 * expected.shape[1]  # about one layer's activations


def _agree(ours: Tensor, theirs: Tensor, share: float) -> bool:
    return bool((ours - theirs).abs().max() <= share * theirs.abs().max())


@dataclass(frozen=True)
class CachedState:
    network: Transformer
    forks: TreeKVCache
    ready: Tensor | None = None
    """Each context's last hidden state, until START has been stepped."""

    def step(self, tokens: Tensor) -> tuple["CachedState", DecoderOutput]:
        network, forks = self.network, self.forks
        if self.ready is not None:
            return CachedState(network, forks), network.decoded(
                self.ready[forks.row_groups.context]
            )
        positions = forks.lengths[forks.row_groups.context] + len(forks.steps)
        forks = forks.extended()
        hidden = network.run((tokens - FIRST_WORD).clamp(min=0), positions, forks)
        return CachedState(network, forks), network.decoded(hidden)

    def select(self, rows: Tensor) -> "CachedState":
        return replace(self, forks=self.forks.select(rows))


@dataclass(frozen=True)
class UncachedState:
    """The slow twin of `CachedState`, which any causal model can do: no cache at all."""

    network: Transformer
    contexts: Tensor  # [N, S]
    given: Tensor  # [N, t], START and the ending so far

    def step(self, tokens: Tensor) -> tuple["UncachedState", DecoderOutput]:
        given = torch.cat([self.given, tokens[:, None]], dim=1)
        every = self.network.teacher_forced(self.contexts, F.pad(given[:, 1:], (0, 1)))
        return replace(self, given=given), every[given.shape[1] - 1 :: given.shape[1]]

    def select(self, rows: Tensor) -> "UncachedState":
        return UncachedState(
            self.network, self.contexts[rows.flatten()], self.given[rows.flatten()]
        )
