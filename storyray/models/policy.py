"""The distribution over endings: a generator, a temperature, and the tokens that are banned.

Samplers and the trainer both go through this module, so they agree on every log-probability.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from storyray.data.tokens import START, prefix_owners, previous_tokens
from storyray.models.categorical import BLOCK, SampledTokens, inverse_cdf, truncate
from storyray.models.generator import NEVER, DecoderOutput, Generator
from storyray.models.hardware import LOG2_E, ROW_MULTIPLE, packed_dense
from storyray.models.sampled_softmax import SampledVocab

_CACHED_ROWS = 32


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0


class Policy(nn.Module):
    """A generator with a table of banned bigrams.

    `banned` [V, C] holds 1 where the column's token may not follow the row's. Vocabularies put the
    C tokens that are ever banned first, so the table stays narrow.
    """

    banned: Tensor

    def __init__(self, generator: Generator, banned: Tensor) -> None:
        super().__init__()
        self.generator = generator
        self.register_buffer("banned", banned.to(torch.uint8), persistent=False)

    def forward(
        self,
        contexts: Tensor,
        endings: Tensor,
        temperature: float = 1.0,
        rng_keys: Tensor | None = None,
        sampled_vocab: SampledVocab | None = None,
    ) -> Tensor:
        """Returns log p(y_t | X, y_<t) for `endings` [B, T], with 0 at padding.

        `rng_keys` turn dropout on. A `sampled_vocab` must include every token of the batch.
        """
        cells = sources = torch.arange(endings.numel(), device=endings.device).view_as(endings)
        if rng_keys is None:  # a context's endings share prefixes, unless dropout tells them apart
            owners = prefix_owners(torch.cat([contexts, endings], dim=1))[:, contexts.shape[1] :]
            sources = cells.gather(0, owners)
        predicted = cells[(endings > START) & (sources == cells)]  # START is given, never predicted
        rows = F.pad(predicted, (0, -len(predicted) % ROW_MULTIPLE))
        decoded = self.generator.teacher_forced(contexts, endings, rng_keys)[rows]
        weight, bias = self.generator.output_layer
        bias = bias / temperature
        copy_tokens, targets = decoded.copy_tokens, endings.flatten()[rows]
        banned = self.banned.index_select(0, previous_tokens(endings).flatten()[rows])
        if sampled_vocab is not None:
            subset = sampled_vocab.tokens
            weight, bias = weight.index_select(0, subset), bias[subset] + sampled_vocab.corrections
            banned = banned[:, subset[subset < banned.shape[1]]]
            indices = sampled_vocab.indices(len(self.banned))
            copy_tokens, targets = indices[copy_tokens], indices[targets]
        device, dtype = endings.device.type, weight.dtype
        if torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
        with torch.autocast(device, enabled=False):
            log_probs: Tensor = _TokenLogProbs.apply(  # type: ignore[no-untyped-call]
                (decoded.features / temperature).to(dtype),
                weight.to(dtype),
                bias.to(dtype),
                (decoded.copy_logits / temperature).to(dtype),
                copy_tokens,
                banned,
                targets[:, None],
            )
        padded = log_probs.new_zeros(endings.numel())
        padded = padded.index_copy(0, predicted, log_probs[: len(predicted)])
        return F.embedding(sources, padded[:, None])[..., 0]

    def without(self, token: int) -> "Policy":
        """Returns a policy with the same generator, in which `token` is always banned."""
        banned = self.banned.clone()
        banned[:, token] = 1
        return Policy(self.generator, banned)


class OutputLayer:
    """A policy's LM head, packed for decoding. It does not follow later changes to the weights."""

    def __init__(self, policy: Policy, sampling: Sampling, tile_rows: int) -> None:
        weight, bias = policy.generator.output_layer
        padding = -len(weight) % BLOCK
        if padding:
            weight = F.pad(weight, (0, 0, 0, padding))
        bias = F.pad(bias / sampling.temperature, (0, padding), value=NEVER)
        self._linear = packed_dense(weight, bias, tile_rows)
        self._banned = policy.banned
        self.sampling = sampling
        self._tile_rows = tile_rows

    def logits(self, decoded: DecoderOutput, previous: Tensor) -> Tensor:
        """Returns logits [N, V padded to a multiple of BLOCK] after the tokens `previous` [N]."""
        sampling, temperature = self.sampling, self.sampling.temperature
        logits = self._linear(decoded.features / temperature)
        banned = self._banned.index_select(0, previous)
        _copy_and_ban(logits, decoded.copy_tokens, decoded.copy_logits / temperature, banned)
        if sampling.top_k is not None or sampling.top_p < 1:
            return truncate(logits, sampling.top_k, sampling.top_p)
        return logits

    def sample(
        self, decoded: DecoderOutput, previous: Tensor, rows: Tensor, uniforms: Tensor
    ) -> SampledTokens:
        """Samples a token for each of `rows`, which may repeat. Logits are made tile by tile."""
        if len(previous) <= self._tile_rows:
            return inverse_cdf(self.logits(decoded, previous), rows, uniforms)
        tokens, log_probs = torch.empty_like(rows), torch.empty_like(uniforms)
        for start in range(0, len(previous), self._tile_rows):
            tile = slice(start, start + self._tile_rows)
            inside = ((rows >= tile.start) & (rows < tile.stop)).nonzero()[:, 0]
            logits = self.logits(decoded[tile], previous[tile])
            samples = inverse_cdf(logits, rows[inside] - start, uniforms[inside])
            tokens[inside], log_probs[inside] = samples.tokens, samples.log_probs
        return SampledTokens(tokens, log_probs)


def _copy_and_ban(logits: Tensor, copy_tokens: Tensor, copy_logits: Tensor, banned: Tensor) -> None:
    if logits.is_cpu:  # where `scatter_add_` would copy all of a bfloat16 array to float32 and back
        rows = torch.arange(len(logits))[:, None]
        logits.index_put_((rows, copy_tokens), copy_logits, accumulate=True)
    else:
        logits.scatter_add_(1, copy_tokens, copy_logits)
    logits[:, : banned.shape[1]].add_(banned, alpha=NEVER)


class _TokenLogProbs(torch.autograd.Function):
    """A fused linear layer and cross-entropy, which returns the targets' log-probabilities.

    Arrays of [N, V] dominate training, and autograd would make five. This makes one, and the
    forward pass turns it in place into the gradient of the logits.
    """

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor,
        copy_logits: Tensor,
        copy_tokens: Tensor,
        banned: Tensor,
        targets: Tensor,
    ) -> Tensor:
        logits = F.linear(features, weight, bias)
        _copy_and_ban(logits, copy_tokens, copy_logits, banned)
        logits.sub_(logits.amax(1, keepdim=True))
        precise = torch.promote_types(logits.dtype, torch.float32)
        target_logits = logits.gather(1, targets).to(precise)
        mass = logits.mul_(LOG2_E).exp2_()
        tiles = mass.split(_CACHED_ROWS) if mass.is_cpu else [mass]  # a CPU casts before it sums
        total = torch.cat([tile.sum(1, keepdim=True, dtype=precise) for tile in tiles])
        # After this, mass / -total is d log p / d logits. The division waits for narrower arrays.
        at_targets = torch.arange(len(mass), device=mass.device)[:, None], targets
        mass[at_targets] = (mass[at_targets] - total).to(mass.dtype)
        ctx.save_for_backward(features, weight, copy_tokens, mass, total)
        return (target_logits - total.log())[:, 0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, copy_tokens, mass, total = ctx.saved_tensors
        scale = (upstream[:, None] / -total).to(mass.dtype)
        grad_weight = mass.T @ (features * scale) if ctx.needs_input_grad[1] else None
        grad_bias = (scale.T @ mass)[0] if ctx.needs_input_grad[2] else None
        grad_copy = mass.gather(1, copy_tokens) * scale
        return mass @ weight * scale, grad_weight, grad_bias, grad_copy, None, None, None
