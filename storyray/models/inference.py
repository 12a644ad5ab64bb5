"""The sampler and the scorer: inference-only copies of the generator and the discriminator."""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from storyray.data.tokens import UNKNOWN, pad_to_multiple, split_sentences
from storyray.models.beam_search import beam_search
from storyray.models.cuda_graphs import GraphCache
from storyray.models.discriminators.base import Discriminator
from storyray.models.hardware import Hardware
from storyray.models.policy import OutputLayer, Policy, Sampling
from storyray.models.rollouts import (
    Branches,
    count_forks,
    count_rollouts,
    sample_rollouts,
    token_rewards,
)
from storyray.models.weights import trainable


class _Replica:
    """A copy of a network at inference precision, on the device that runs it."""

    def __init__(self, network: nn.Module, hardware: Hardware, static: bool) -> None:
        # Unless a network is `static`, its shapes depend on values anyway, so it always merges.
        self.hardware = hardware if static else replace(hardware, merge=True)
        # Buffers are not cast: in bfloat16, rotary frequencies would misplace tokens.
        device, dtype = hardware.device, hardware.dtype
        copies = {id(p): _inference_copy(p, device, dtype) for p in network.parameters()}
        self._network = copy.deepcopy(network, dict(copies)).to(device)
        # For each trainable parameter, the tensors that `load` writes it to.
        self._targets = {id(p): [copies[id(p)]] for p in trainable(network).values()}
        # A layer marked `keep_float32` gets a weight of its own, even if it was tied to another.
        for source, module in zip(network.modules(), self._network.modules(), strict=True):
            if dtype != torch.float32 and hasattr(source, "keep_float32"):
                weight = cast(Tensor, source.weight)
                module.weight = _inference_copy(weight, device, weight.dtype)
                if weight.requires_grad:
                    self._targets[id(weight)].append(module.weight)
        self._graphs = GraphCache() if self.hardware.captures_graphs else None

    def load(self, weights: Tensor) -> None:
        """Copies in new weights, as `flatten_weights` gives them."""
        sizes = [targets[0].numel() for targets in self._targets.values()]
        parts = weights.to(self.hardware.device).split(sizes)
        for targets, part in zip(self._targets.values(), parts, strict=True):
            for target in targets:
                target.copy_(part.view_as(target))

    def _run(
        self, function: Callable[..., Sequence[Tensor]], settings: Hashable, *inputs: Tensor
    ) -> Sequence[Tensor]:
        return self._graphs.run(function, settings, *inputs) if self._graphs else function(*inputs)

    def _bucketed(self, tokens: Tensor) -> Tensor:
        """Pads `tokens` to one of few widths, since each shape needs its own CUDA graph."""
        return pad_to_multiple(tokens, 16 if self._graphs else 1).to(self.hardware.device)


class Sampler(_Replica):
    """Runs `sample_rollouts` and `beam_search` in chunks that fit in memory."""

    _network: Policy
    _output: OutputLayer | None

    def __init__(self, policy: Policy, hardware: Hardware) -> None:
        super().__init__(policy, hardware, static=not policy.generator.cache_per_token)
        self._prepare()

    def load(self, weights: Tensor) -> None:
        super().load(weights)
        self._prepare()

    def sample(
        self,
        contexts: Tensor,
        rng_keys: Tensor,
        rollouts: int,
        length: int,
        sampling: Sampling,
        stride: int = 1,
    ) -> Branches:
        """Samples an ending of at most `length` tokens for each context, and its completions."""
        hardware, device, forks = self.hardware, self.hardware.device, count_forks(length, stride)
        contexts, rng_keys = self._bucketed(contexts), rng_keys.to(device)
        width = 1 + forks * rollouts
        tokens = torch.empty(len(rng_keys), width, length, dtype=torch.int32, device=device)
        log_probs = torch.empty(len(rng_keys), length, device=device)
        # A branch's KV cache holds its own tokens and a share of its context's.
        cached = (length + contexts.shape[1] // width) * self._network.generator.cache_per_token
        fitting = hardware.cache_bytes // max(cached * hardware.dtype.itemsize, 1)
        limit = min(hardware.chunk_branches, fitting)
        for rows, block, columns in _chunks(len(rng_keys), rollouts, forks, limit, device):
            # A row's first chunk samples its ending. Later chunks are given that ending, since at
            # another batch size rounding could change a token.
            endings = [tokens[rows, 0].long()] if block.start else []
            settings = block, length, sampling, stride
            sample = partial(self._sample_chunk, *settings)
            inputs = contexts[rows], rng_keys[rows], *endings
            tokens[rows, columns], chunk_log_probs = self._run(sample, settings, *inputs)
            if not endings:
                log_probs[rows] = chunk_log_probs
        return Branches(tokens, log_probs)

    def search(
        self, contexts: Tensor, beams: int, length: int, rules: tuple[float, float, int | None]
    ) -> Tensor:
        """Returns each context's `beams` best endings [B, beams, length], as `generate` finds them.

        Where there are fewer endings than beams, the best is repeated.
        """
        policy, found = self._network.without(UNKNOWN), []
        for part in contexts.split(max(1, self.hardware.tile_rows // beams)):
            best = beam_search(policy, part.to(self.hardware.device), beams, length, *rules)
            beam = torch.arange(beams, device=best.tokens.device)
            beam = beam * (beam < best.scores.isfinite().sum(1, keepdim=True))
            tokens = best.tokens.take_along_dim(beam[..., None], dim=1)
            found.append(pad_to_multiple(tokens, length))
        return torch.cat(found)

    @torch.no_grad()
    def _sample_chunk(
        self, block: range, length: int, sampling: Sampling, stride: int, *inputs: Tensor
    ) -> Sequence[Tensor]:
        output = self._output
        if output is None or output.sampling != sampling:
            output = OutputLayer(self._network, sampling, self.hardware.tile_rows)
            # A CUDA graph must pack the layer in every replay, or it would miss new weights.
            self._output = None if self._graphs else output
        branches = sample_rollouts(
            self._network,
            *inputs,
            rollouts=block,
            length=length,
            output=output,
            hardware=self.hardware,
            stride=stride,
        )
        return branches.tokens.int(), branches.log_probs

    def _prepare(self) -> None:
        self._network.generator.prepare_for_inference()
        self._output = None


class Scorer(_Replica):
    """Scores branches with the discriminator, in chunks that fit in memory."""

    _network: Discriminator

    def __init__(self, network: Discriminator, hardware: Hardware) -> None:
        super().__init__(network, hardware, network.static)

    def rewards(self, contexts: Tensor, tokens: Tensor, stride: int = 1) -> Tensor:
        """Returns the reward of each token of the endings [B, T], for branches [B, P, T]."""
        endings = tokens[:, 0].to(self.hardware.device)
        return token_rewards(self.scores(contexts, tokens, stride), endings, stride)

    def scores(self, contexts: Tensor, tokens: Tensor, stride: int = 1) -> Tensor:
        """Returns the probability that each branch is the human ending, [B, P]."""
        hardware, device = self.hardware, self.hardware.device
        sentences, tokens = self._bucketed(split_sentences(contexts)), tokens.to(device)
        rollouts, forks = count_rollouts(tokens, stride), count_forks(tokens.shape[2], stride)

        def score(sentences: Tensor, tokens: Tensor) -> Sequence[Tensor]:
            return [self._network.score_branches(sentences, tokens.long(), stride, hardware.merge)]

        scores = torch.empty(tokens.shape[:2], device=device)
        for rows, _, columns in _chunks(
            len(tokens), rollouts, forks, hardware.chunk_branches, device
        ):
            inputs = sentences[rows], tokens[rows, columns]
            (scores[rows, columns],) = self._run(score, stride, *inputs)
        return scores


def _inference_copy(weight: Tensor, device: torch.device, dtype: torch.dtype) -> nn.Parameter:
    """Casts a weight. A frozen one that needs no cast is shared, since it never changes."""
    return nn.Parameter(weight.detach().to(device, dtype, copy=weight.requires_grad), False)


def _chunks(
    rows: int, rollouts: int, forks: int, limit: int, device: torch.device
) -> Iterator[tuple[slice, range, Tensor | slice]]:
    """Splits a batch into chunks of about `limit` branches, so that memory does not grow with M.

    Yields a chunk's rows, its rollouts, and the columns of [B, P] that hold the ending and those
    rollouts. Rows share nothing, so they are split first.
    """
    width = max(1, min(rollouts, (limit - 1) // max(forks, 1)))
    height = max(1, limit // (1 + forks * min(width, rollouts)))
    for top in range(0, rows, height):
        for first in range(0, max(rollouts, 1), width):
            block = range(first, min(first + width, rollouts))
            columns: Tensor | slice = slice(None)
            if len(block) < rollouts:
                own = [1 + fork * rollouts + rollout for fork in range(forks) for rollout in block]
                columns = torch.tensor([0, *own], device=device)
            yield slice(top, top + height), block, columns
