"""The distribution over endings: a generator, a temperature, and the tokens it may not write.

Samplers and the trainer both go through this module, so they agree on every log-probability.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from storyray.data.tokens import START, previous_tokens
from storyray.models.categorical import BLOCK, SampledTokens, inverse_cdf, truncate
from storyray.models.generator import NEVER, DecoderOutput, Generator
from storyray.models.hardware import LOG2_E, ROW_MULTIPLE, packed_dense
from storyray.models.sampled_softmax import SampledVocab


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0


class Policy(nn.Module):
    """`banned` [V, C] holds 1 where the token of the column may not follow that of the row.

    Vocabularies put the C tokens that are ever banned first, so the table stays narrow.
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
        """log p(y_t | X, y_<t) for `endings` [B, T], and 0 at padding. `rng_keys` turn dropout on.

        With a `sampled_vocab` that has every token of the batch, the softmax's sum is estimated.
        """
        real = (endings > START).flatten().nonzero()[:, 0]  # START is given, never written
        rows = F.pad(real, (0, -len(real) % ROW_MULTIPLE))
        decoded = self.generator.teacher_forced(contexts, endings, rng_keys)[rows]
        weight, bias = self.generator.output_layer
        bias, boosted, targets = bias / temperature, decoded.boosted, endings.flatten()[rows]
        banned = self.banned.index_select(0, previous_tokens(endings).flatten()[rows])
        if sampled_vocab is not None:
            listed = sampled_vocab.tokens
            weight, bias = weight.index_select(0, listed), bias[listed] + sampled_vocab.corrections
            banned = banned[:, listed[listed < banned.shape[1]]]
            places = sampled_vocab.places(len(self.banned))
            boosted, targets = places[boosted], places[targets]
        device = endings.device.type
        dtype = (
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        )
        with torch.autocast(device, enabled=False):
            log_probs: Tensor = _TokenLogProbs.apply(  # type: ignore[no-untyped-call]
                (decoded.features / temperature).to(dtype),
                weight.to(dtype),
                bias.to(dtype),
                (decoded.boosts / temperature).to(dtype),
                boosted,
                banned,
                targets,
            )
        placed = log_probs.new_zeros(endings.numel()).index_copy(0, real, log_probs[: len(real)])
        return placed.view_as(endings)

    def without(self, token: int) -> "Policy":
        """The same generator, which may never write `token`."""
        banned = self.banned.clone()
        banned[:, token] = 1
        return Policy(self.generator, banned)


class OutputLayer:
    """A policy's last layer, laid out for decoding with the weights that it has now."""

    def __init__(self, policy: Policy, sampling: Sampling, tile_rows: int) -> None:
        weight, bias = policy.generator.output_layer
        spare = -len(weight) % BLOCK
        if spare:
            weight = F.pad(weight, (0, 0, 0, spare))
        bias = F.pad(bias / sampling.temperature, (0, spare), value=NEVER)
        self._product = packed_dense(weight, bias, tile_rows)
        self._banned = policy.banned
        self.sampling = sampling
        self._tile_rows = tile_rows

    def logits(self, decoded: DecoderOutput, previous: Tensor) -> Tensor:
        """[N, V rounded up to a multiple of BLOCK], for rows whose last token is `previous` [N]."""
        sampling = self.sampling
        logits = self._product(decoded.features / sampling.temperature)
        banned = self._banned.index_select(0, previous)
        _adjust(logits, decoded.boosted, decoded.boosts / sampling.temperature, banned)
        if sampling.top_k is not None or sampling.top_p < 1:
            return truncate(logits, sampling.top_k, sampling.top_p)
        return logits

    def draw(
        self, decoded: DecoderOutput, previous: Tensor, rows: Tensor, uniforms: Tensor
    ) -> SampledTokens:
        """A token for each of `rows`, making the logits a tile at a time."""
        if len(previous) <= self._tile_rows:
            return inverse_cdf(self.logits(decoded, previous), rows, uniforms)
        draws = SampledTokens(torch.empty_like(rows), torch.empty_like(uniforms))
        for start in range(0, len(previous), self._tile_rows):
            tile = slice(start, start + self._tile_rows)
            inside = ((rows >= tile.start) & (rows < tile.stop)).nonzero()[:, 0]
            logits = self.logits(decoded[tile], previous[tile])
            part = inverse_cdf(logits, rows[inside] - start, uniforms[inside])
            draws.tokens[inside], draws.log_probs[inside] = part.tokens, part.log_probs
        return draws


def _adjust(logits: Tensor, boosted: Tensor, boosts: Tensor, banned: Tensor) -> None:
    logits.scatter_add_(1, boosted, boosts)
    logits[:, : banned.shape[1]].add_(banned, alpha=NEVER)


class _TokenLogProbs(torch.autograd.Function):
    """The output layer, softmax and choice of target as one step.

    The V-wide arrays dominate training. Autograd would keep or make five of them; this has one,
    which leaves the forward pass already holding the gradient of the logits.
    """

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor,
        boosts: Tensor,
        boosted: Tensor,
        banned: Tensor,
        targets: Tensor,
    ) -> Tensor:
        logits = F.linear(features, weight, bias)
        _adjust(logits, boosted, boosts, banned)
        logits.sub_(logits.amax(1, keepdim=True))
        exact = torch.promote_types(logits.dtype, torch.float32)
        chosen = logits.gather(1, targets[:, None]).to(exact)
        mass = logits.mul_(LOG2_E).exp2_()
        total = mass.sum(1, keepdim=True, dtype=exact)
        # After this, mass / -total is d log p / d logits. The division waits for narrower arrays.
        mass.scatter_(
            1, targets[:, None], (mass.gather(1, targets[:, None]) - total).to(mass.dtype)
        )
        ctx.save_for_backward(features, weight, boosted, mass, total)
        return (chosen - total.log())[:, 0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, boosted, mass, total = ctx.saved_tensors
        scale = (upstream[:, None] / -total).to(mass.dtype)
        return (
            mass @ weight * scale,
            mass.T @ (features * scale) if ctx.needs_input_grad[1] else None,
            (scale.T @ mass)[0] if ctx.needs_input_grad[2] else None,
            mass.gather(1, boosted) * scale,
            None,
            None,
            None,
        )
