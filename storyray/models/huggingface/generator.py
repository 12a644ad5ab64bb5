"""A causal language model as the generator.

The model sees plain text after its BOS token, as it did in pre-training and will after export, so
storyray's END and START are left out of its input. One hidden state after a sentence predicts both
END (as the model's EOS) and the next sentence's first token, since the policy bans END after END.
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
    prefix_owners,
    previous_tokens,
)
from storyray.errors import StoryrayError
from storyray.models.generator import NEVER, DecoderOutput, DecoderState
from storyray.models.hardware import packed_dense
from storyray.models.huggingface import kv_cache
from storyray.models.huggingface.kv_cache import KeyValues, PrefillLayout, TreeKVCache
from storyray.models.huggingface.loading import max_positions
from storyray.models.row_groups import RowGroups

_USUAL_ROWS = 64


@dataclass(frozen=True)
class SpecialTokens:
    """A model's special tokens, in its own ids, which are storyray's minus FIRST_WORD."""

    vocabulary: int
    opening: int  # BOS
    closing: int  # EOS
    unwritten: list[int]  # suppressed: markers, and tokens with a line break or other control code


@dataclass(frozen=True)
class BaseModelRef:
    """Identifies the base model. A LoRA run stores only its adapters, and needs the base again."""

    name: str
    revision: str | None
    digest: str
    lora_rank: int | None


@dataclass(frozen=True)
class ModelInputs:
    ids: Tensor  # [N, L], the model's own, padded on the right
    positions: Tensor  # [N, tokens], for each of storyray's tokens, the index of the last id so far

    @property
    def lengths(self) -> Tensor:
        return self.positions[:, -1] + 1


class Transformer(nn.Module):
    """Wraps a causal language model as a `Generator`.

    It probes the model for its logit scale and for whether it can use the KV cache, since a wrong
    guess about either would silently give wrong probabilities.
    """

    suppressed: Tensor

    def __init__(self, model: Any, special_tokens: SpecialTokens, origin: BaseModelRef) -> None:
        super().__init__()
        self.model, self.special_tokens, self.origin = model, special_tokens, origin
        suppressed = torch.zeros(special_tokens.vocabulary, dtype=torch.bool)
        suppressed[special_tokens.unwritten] = True
        self.register_buffer("suppressed", F.pad(suppressed, (FIRST_WORD, 0)), persistent=False)
        self.max_positions = max_positions(model.config)
        self.uses_kv_cache, self.cache_per_token, self._scale = False, 1, 1.0
        self._probe_output_layer()
        self._probe_kv_cache()
        model.get_output_embeddings().keep_float32 = True  # samplers centre it before they round it

    @property
    def output_layer(self) -> tuple[Tensor, Tensor]:
        """The LM head in storyray's ids, minus its mean row. That changes no probability, and moves
        the logits near zero: GPT-2's lie near -60, where bfloat16 cannot tell them apart."""
        head, special_tokens = self.model.get_output_embeddings(), self.special_tokens
        ids = torch.arange(special_tokens.vocabulary, device=self.suppressed.device)
        # A special token may lie beyond the head's rows. It is suppressed, so any row will do.
        last = len(head.weight) - 1
        rows = F.pad(ids.clamp(max=last), (FIRST_WORD, 0), value=special_tokens.closing)
        bias = head.weight.new_zeros(len(rows)) if head.bias is None else head.bias[rows]
        weight = head.weight.index_select(0, rows).sub_(head.weight.detach().mean(0))
        bias = (self._scale * bias).masked_fill(self.suppressed, NEVER)
        return weight.to(self._dtype), bias.to(self._dtype)

    @property
    def _dtype(self) -> Any:
        return self.model.get_input_embeddings().weight.dtype

    @property
    def _body(self) -> Any:
        """The model without its LM head. Llama 4 gives itself as its `base_model`."""
        return self.model.model if self.model.base_model is self.model else self.model.base_model

    def encode(self, contexts: Tensor) -> DecoderState:
        if not self.uses_kv_cache:
            return UncachedState(self, contexts, contexts[:, :0])
        distinct, context = contexts.unique_consecutive(dim=0, return_inverse=True)
        inputs = self._inputs(join(distinct, distinct.new_full((len(distinct), 1), START)))
        shared: list[KeyValues] = []
        last = self._prefill(inputs, inputs.positions[:, -1:], shared)[:, 0]
        groups = RowGroups.of(len(distinct), context)
        return CachedState(self, TreeKVCache(shared, inputs.lengths, groups, contexts[:, :0]), last)

    def teacher_forced(
        self, contexts: Tensor, endings: Tensor, rng_keys: Tensor | None = None
    ) -> DecoderOutput:
        inputs = self._inputs(join(contexts, previous_tokens(endings)))
        wanted = inputs.positions.gather(1, positions_after(contexts, endings.shape[1]))
        if not self.uses_kv_cache:
            hidden = self._body(input_ids=inputs.ids, use_cache=False).last_hidden_state
            return self.decoded(hidden[torch.arange(len(hidden))[:, None], wanted].flatten(0, 1))
        groups = F.pad((contexts[1:] != contexts[:-1]).any(1), (1, 0)).cumsum(0)
        return self.decoded(self._prefill(inputs, wanted, groups=groups).flatten(0, 1))

    @torch.no_grad()
    def prepare_for_inference(self) -> None:
        """Merges each LoRA adapter into a copy of its layer's weight, saving a third of the time.

        PEFT's `merge` would overwrite the base weight, which the next version of the adapter needs.
        """
        for module in self.model.modules():
            # The adapters of experts and routers wrap other modules, and are applied in each pass.
            if not isinstance(getattr(module, "base_layer", None), nn.Linear | Conv1D):
                continue
            weight = module.base_layer.weight + module.get_delta_weight("default")
            weight = weight.T.contiguous() if module.fan_in_fan_out else weight
            module.forward = packed_dense(weight, module.base_layer.bias, _USUAL_ROWS)

    def run(self, ids: Tensor, positions: Tensor, layout: PrefillLayout | TreeKVCache) -> Tensor:
        """Returns the last layer's hidden states [M, E] for the packed tokens `ids` [M]."""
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

    def _inputs(self, tokens: Tensor) -> ModelInputs:
        """Converts storyray's tokens to the model's. Each START before the first word becomes BOS.

        An ending with no context thus follows two of them, which tells it from a story's opening.
        """
        words = is_word(tokens)
        kept = words | ((tokens == START) & (words.cumsum(1) == 0))
        positions = kept.cumsum(1) - 1
        ids = tokens.new_full((len(tokens), int(positions.max()) + 1), self.special_tokens.opening)
        ids[words.nonzero()[:, 0], positions[words]] = tokens[words] - FIRST_WORD
        return ModelInputs(ids, positions)

    def _prefill(
        self,
        inputs: ModelInputs,
        wanted: Tensor,
        cache: list[KeyValues] | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        """Returns the hidden states at the positions `wanted` [N, K], and fills `cache` if given.

        A prefix that several rows share is read once. `groups` [N] numbers the rows' contexts.
        """
        row, column = (torch.arange(size, device=wanted.device) for size in inputs.ids.shape)
        present = column < inputs.lengths[:, None]
        owners = prefix_owners(inputs.ids.masked_fill(~present, -1))
        owned = present & (owners == row[:, None])
        tokens = (owned.flatten().cumsum(0).view_as(owned) - 1).gather(0, owners).clamp(min=0)
        cells = owned.flatten().nonzero()[:, 0]
        layout = PrefillLayout(tokens, cells, cache)
        if groups is not None:
            layout = layout.merged(groups, inputs.lengths)
        hidden = self.run(inputs.ids[owned], cells % len(column), layout)
        return F.embedding(tokens.gather(1, wanted), hidden)

    @torch.no_grad()
    def _probe_output_layer(self) -> None:
        """Measures the scale of the logits, which each family of models names differently."""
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
    def _probe_kv_cache(self) -> None:
        """Turns the KV cache on if it gives the same hidden states as plain passes do.

        It does not for recurrent layers, or for an attention that cannot be replaced.
        """
        a, b, c = (FIRST_WORD + n % self.special_tokens.vocabulary for n in (5, 1, 4))
        contexts = torch.tensor([[START, a, b, c, END], [START, c, END, PAD, PAD]])
        endings = torch.tensor([[b, a, END], [a, c, END]])
        expected = self.teacher_forced(contexts, endings).features
        self.uses_kv_cache, self.model.config._attn_implementation = True, kv_cache.IMPLEMENTATION
        # Llama 4 attends by a token's index in the row, which only a very long text would show.
        chunked = getattr(self.model.config.get_text_config(), "attention_chunk_size", None)
        try:
            state = self.encode(contexts)
            for tokens in previous_tokens(endings).T:
                state, stepped = state.step(tokens)
            self.uses_kv_cache = (
                not chunked
                and _agree(stepped.features, expected[2::3], 1e-3)
                and _agree(self.teacher_forced(contexts, endings).features, expected, 1e-3)
            )
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
            self.uses_kv_cache = False
        if self.uses_kv_cache:
            assert isinstance(state, CachedState)
            parts = [part for layer in state.cache.shared for part in (layer.keys, layer.values)]
            self.cache_per_token = sum(part[0, :, 0].numel() for part in parts)
        else:
            self.model.config._attn_implementation = "eager"
            self.cache_per_token = 64 * expected.shape[1]  # about one layer's activations


def _agree(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((actual - expected).abs().max() <= tolerance * expected.abs().max())


@dataclass(frozen=True)
class CachedState:
    """A `DecoderState` with a KV cache."""

    network: Transformer
    cache: TreeKVCache
    prefilled: Tensor | None = None  # each context's last hidden state, until the step on START

    def step(self, tokens: Tensor) -> tuple["CachedState", DecoderOutput]:
        network, cache, context = self.network, self.cache, self.cache.groups.context
        if self.prefilled is not None:
            return CachedState(network, cache), network.decoded(self.prefilled[context])
        positions = cache.lengths[context] + len(cache.steps)
        cache = cache.extended()
        hidden = network.run((tokens - FIRST_WORD).clamp(min=0), positions, cache)
        return CachedState(network, cache), network.decoded(hidden)

    def select(self, rows: Tensor) -> "CachedState":
        return replace(self, cache=self.cache.select(rows))


@dataclass(frozen=True)
class UncachedState:
    """A `DecoderState` for any causal model, which runs the whole text again for each token."""

    network: Transformer
    contexts: Tensor  # [N, S]
    prefixes: Tensor  # [N, t], START and the ending so far

    def step(self, tokens: Tensor) -> tuple["UncachedState", DecoderOutput]:
        prefixes = torch.cat([self.prefixes, tokens[:, None]], dim=1)
        decoded = self.network.teacher_forced(self.contexts, F.pad(prefixes[:, 1:], (0, 1)))
        return replace(self, prefixes=prefixes), decoded[prefixes.shape[1] - 1 :: prefixes.shape[1]]

    def select(self, rows: Tensor) -> "UncachedState":
        rows = rows.flatten()
        return UncachedState(self.network, self.contexts[rows], self.prefixes[rows])
