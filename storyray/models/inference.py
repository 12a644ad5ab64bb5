"""The two roles that only infer. Ray actors, benchmarks and `generate` all call these."""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from storyray.data.tokens import pad_to_multiple, split_sentences
from storyray.models.branches import Branches, chunks, columns, forks_in, rollouts_in
from storyray.models.cuda_graphs import GraphCache
from storyray.models.discriminators.base import Discriminator
from storyray.models.hardware import Hardware
from storyray.models.policy import OutputLayer, Policy, Sampling
from storyray.models.rollouts import sample_rollouts, token_rewards
from storyray.models.weights import trainable


class _Replica:
    """A copy of a network at inference precision, on the device that runs it."""

    def __init__(self, network: nn.Module, hardware: Hardware, static: bool) -> None:
        """A network that is not `static` has shapes that depend on values, and so always merges."""
        self.hardware = hardware if static else replace(hardware, merge=True)
        # Only parameters are lowered: in bfloat16, rotary frequencies would misplace tokens.
        lowered = {
            id(each): nn.Parameter(
                each.detach().to(hardware.device, hardware.dtype, copy=each.requires_grad), False
            )
            for each in network.parameters()
        }
        self._trainable = [lowered[id(each)] for each in trainable(network).values()]
        self._network = copy.deepcopy(network, lowered).to(hardware.device)
        # A layer marked `unrounded` keeps a float32 weight, apart from any that it is tied to.
        self._unrounded: dict[int, Tensor] = {}
        for source, copied in zip(network.modules(), self._network.modules(), strict=True):
            if hardware.dtype != torch.float32 and hasattr(source, "unrounded"):
                weight = cast(Tensor, source.weight)
                exact = weight.detach().to(hardware.device, copy=weight.requires_grad)
                copied.weight = nn.Parameter(exact, False)
                self._unrounded[id(lowered[id(weight)])] = copied.weight
        self._graphs = GraphCache() if self.hardware.captures_graphs else None

    def load(self, weights: Tensor) -> None:
        """Takes the output of `flatten_weights`."""
        parts = weights.to(self.hardware.device).split([p.numel() for p in self._trainable])
        for parameter, part in zip(self._trainable, parts, strict=True):
            parameter.copy_(part.view_as(parameter))
            if id(parameter) in self._unrounded:
                self._unrounded[id(parameter)].copy_(part.view_as(parameter))

    def _run(
        self, function: Callable[..., Sequence[Tensor]], settings: Hashable, *inputs: Tensor
    ) -> Sequence[Tensor]:
        if self._graphs is None:
            return function(*inputs)
        return self._graphs.run(function, settings, *inputs)

    def _bucketed(self, tokens: Tensor) -> Tensor:
        return pad_to_multiple(tokens, 1 if self._graphs is None else 16).to(self.hardware.device)


class Sampler(_Replica):
    """Writes endings and their Monte Carlo completions."""

    _network: Policy

    def __init__(self, policy: Policy, hardware: Hardware) -> None:
        super().__init__(policy, hardware, static=not policy.generator.cache_per_token)
        self._settle()

    def load(self, weights: Tensor) -> None:
        super().load(weights)
        self._settle()

    def sample(
        self,
        contexts: Tensor,
        rng_keys: Tensor,
        rollouts: int,
        length: int,
        sampling: Sampling,
        stride: int = 1,
    ) -> Branches:
        """An ending of at most `length` tokens for each context, with `rollouts` completions after
        every `stride` of them."""
        device, forks = self.hardware.device, forks_in(length, stride)
        contexts, rng_keys = self._bucketed(contexts), rng_keys.to(device)
        width = 1 + forks * rollouts
        tokens = torch.empty(len(rng_keys), width, length, dtype=torch.int32, device=device)
        log_probs = torch.empty(len(rng_keys), length, device=device)
        limit = self._branches_at_once(length + contexts.shape[1] // width)
        for rows, block in chunks(len(rng_keys), rollouts, forks, limit):

            def grow_block(*inputs: Tensor, block: range = block) -> Sequence[Tensor]:
                grown = sample_rollouts(
                    self._network,
                    *inputs,
                    rollouts=block,
                    length=length,
                    output=self._output_layer(sampling),
                    hardware=self.hardware,
                    stride=stride,
                )
                return grown.tokens.int(), grown.log_probs

            # A row's first block draws its ending. Later ones are told it, since at another
            # batch size rounding could tip a draw the other way.
            known = [] if block.start == 0 else [tokens[rows, 0].long()]
            grown, grown_log_probs = self._run(
                grow_block,
                (block, length, sampling, stride),
                contexts[rows],
                rng_keys[rows],
                *known,
            )
            if len(block) == rollouts:
                tokens[rows] = grown
            else:
                tokens[rows, columns(block, rollouts, forks, device)] = grown
            if not known:
                log_probs[rows] = grown_log_probs
        return Branches(tokens, log_probs)

    def _settle(self) -> None:
        self._network.generator.prepare_for_inference()
        self._output: OutputLayer | None = None

    @torch.no_grad()
    def _output_layer(self, sampling: Sampling) -> OutputLayer:
        """Laid out once for these weights. A graph does it in each replay, to see new ones."""
        if self._output is not None and self._output.sampling == sampling:
            return self._output
        output = OutputLayer(self._network, sampling, self.hardware.tile_rows)
        self._output = None if self._graphs else output
        return output

    def _branches_at_once(self, tokens: int) -> int:
        """For branches that each account for this many `tokens` of a cache."""
        hardware = self.hardware
        held = tokens * self._network.generator.cache_per_token * hardware.dtype.itemsize
        return min(hardware.chunk_branches, hardware.cache_bytes // max(held, 1))


class Scorer(_Replica):
    """Turns branches into a reward for every token."""

    _network: Discriminator

    def __init__(self, network: Discriminator, hardware: Hardware) -> None:
        super().__init__(network, hardware, network.static)

    def rewards(self, contexts: Tensor, tokens: Tensor, stride: int = 1) -> Tensor:
        """[B, T], for the `tokens` of `Branches`."""
        endings = tokens[:, 0].to(self.hardware.device)
        return token_rewards(self.scores(contexts, tokens, stride), endings, stride)

    def scores(self, contexts: Tensor, tokens: Tensor, stride: int = 1) -> Tensor:
        """R+ of every branch, [B, P]."""
        hardware = self.hardware
        sentences, tokens = self._bucketed(split_sentences(contexts)), tokens.to(hardware.device)
        rollouts, forks = rollouts_in(tokens, stride), forks_in(tokens.shape[2], stride)

        def score_block(sentences: Tensor, tokens: Tensor) -> Sequence[Tensor]:
            return [self._network.score_branches(sentences, tokens.long(), stride, hardware.merge)]

        scores = torch.empty(tokens.shape[:2], device=hardware.device)
        for rows, block in chunks(len(tokens), rollouts, forks, hardware.chunk_branches):
            whole = len(block) == rollouts
            chosen = slice(None) if whole else columns(block, rollouts, forks, hardware.device)
            (scores[rows, chosen],) = self._run(
                score_block, stride, sentences[rows], tokens[rows, chosen]
            )
        return scores
