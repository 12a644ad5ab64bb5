"""The sampler and the scorer, which turn a batch of contexts into endings with token rewards.

`distributed/actors` runs these two classes as Ray actors. `LocalRolloutWorkers` runs them in turn.
"""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from storyray.config.rewards import DISCRIMINATOR, EndingReward
from storyray.data.tokenizer import Tokenizer
from storyray.data.tokens import PAD
from storyray.endings.settings import DecodingSettings
from storyray.errors import diverged
from storyray.models.discriminators.base import Discriminator
from storyray.models.hardware import Hardware
from storyray.models.inference import Sampler, Scorer
from storyray.models.policy import Policy, Sampling
from storyray.models.rollouts import Branches, UniqueBranches, token_rewards
from storyray.rewards.functions import RewardFunctions
from storyray.training.meter import Mean


@dataclass(frozen=True)
class Weights:
    """A handle to a network's parameters after `version` updates of the adversarial phase."""

    version: int
    fetch: Callable[[], Tensor]
    tag: uuid.UUID = field(default_factory=uuid.uuid4)


@dataclass(frozen=True)
class RolloutRequest:
    """Asks for an ending to each context and, given a discriminator, for its rewards.

    It names the weights to use, so a worker that has just been restarted gives the same answer.
    """

    contexts: Tensor  # [B, S]
    rng_keys: Tensor  # [B]
    length: int
    temperature: float
    generator: Weights
    rollouts: int = 0
    """M: the number of Monte Carlo completions from each prefix."""
    discriminator: Weights | None = None
    stride: int = 1
    """Completions start after every this many tokens."""
    search: DecodingSettings | None = None
    """Given this, endings come from beam search, and not from sampling."""
    kept: int = 1
    """The number of beams that are returned for each context, in a row each."""


@dataclass(frozen=True)
class Experience:
    """The sampled endings of a batch and, once they are scored, their rewards."""

    endings: Tensor  # [B, T]
    log_probs: Tensor  # [B, T], under the sampler's weights; 0 for beams
    version: int
    """The version of the sampler's weights."""
    sampler_seconds: float
    rewards: Tensor | None = None  # [B, T]
    scorer_seconds: float = 0.0
    scores: Mapping[str, Tensor] = field(default_factory=dict)
    """Each reward's unweighted score of the whole endings, [B]."""

    @property
    def mask(self) -> Tensor:
        return self.endings != PAD

    def plus(self, scores: Tensor) -> "Experience":
        """Adds a score of each whole ending [B] to the rewards of its tokens."""
        assert self.rewards is not None
        return replace(self, rewards=self.rewards + scores[:, None] * self.mask)

    def reward_metrics(self) -> dict[str, Mean]:
        assert self.rewards is not None
        final = self.rewards.gather(1, self.mask.sum(1, keepdim=True) - 1)
        return {
            "reward": Mean(final.sum(), len(final)),
            "reward_spread": Mean(final.std(correction=0)),
        } | {f"reward/{name}": Mean(each.sum(), len(each)) for name, each in self.scores.items()}

    @staticmethod
    def concat(parts: Sequence["Experience"]) -> "Experience":
        rewards = [part.rewards for part in parts if part.rewards is not None]
        return Experience(
            torch.cat([part.endings for part in parts]),
            torch.cat([part.log_probs for part in parts]),
            min(part.version for part in parts),
            sum(part.sampler_seconds for part in parts),
            torch.cat(rewards) if rewards else None,
            sum(part.scorer_seconds for part in parts),
            {name: torch.cat([part.scores[name] for part in parts]) for name in parts[0].scores},
        )


@dataclass(frozen=True)
class UnscoredRollouts:
    """What a sampler passes to a scorer: the endings, and all their completions."""

    experience: Experience
    branches: Branches


@dataclass(frozen=True)
class ScorerSpec:
    """A scorer's constructor arguments. `tokenizer` is the generator's."""

    discriminator: Discriminator
    rewards: Mapping[str, EndingReward]
    tokenizer: Tokenizer


class RolloutWorkers(Protocol):
    """A trainer's interface to its pool of samplers and scorers."""

    def publish(self, weights: Tensor, version: int) -> Weights:
        """Makes the output of `flatten_weights` available to requests."""

    def submit(self, request: RolloutRequest) -> Callable[[], Experience]:
        """Starts a request. Calling the result waits for it."""


class _Worker:
    def __init__(self, engine: Sampler | Scorer) -> None:
        self._engine = engine
        self._loaded: uuid.UUID | None = None

    def _sync_weights(self, weights: Weights) -> None:
        if self._loaded != weights.tag:
            self._engine.load(weights.fetch())
            self._loaded = weights.tag


class SamplerWorker(_Worker):
    """Samples an ending for each context, and M completions of each of its prefixes."""

    _engine: Sampler

    def __init__(self, policy: Policy, hardware: Hardware) -> None:
        super().__init__(Sampler(policy, hardware))

    def sample(self, request: RolloutRequest) -> UnscoredRollouts:
        start = time.perf_counter()
        self._sync_weights(request.generator)
        if search := request.search:
            beams = self._engine.search(
                request.contexts, search.beams, request.length, search.rules
            )
            rows = beams[:, : request.kept].flatten(0, 1)
            sampled = Branches(rows[:, None], torch.zeros(rows.shape))
        else:
            sampled = self._engine.sample(  # `sample_rollouts`, in chunks that fit in memory
                request.contexts,
                request.rng_keys,
                request.rollouts,
                request.length,
                Sampling(request.temperature),
                request.stride,
            )
        branches = Branches(sampled.tokens.cpu(), sampled.log_probs.cpu())
        # Sampling from NaN logits gives padding.
        if not (branches.log_probs.isfinite().all() and branches.endings[:, 0].all()):
            raise diverged("a token's probability")
        version, seconds = request.generator.version, time.perf_counter() - start
        experience = Experience(branches.endings.long(), branches.log_probs, version, seconds)
        return UnscoredRollouts(experience, branches)


class ScorerWorker(_Worker):
    """Scores every completion by the weighted sum of the rewards, and averages them per token."""

    _engine: Scorer

    def __init__(self, spec: ScorerSpec, hardware: Hardware) -> None:
        super().__init__(Scorer(spec.discriminator, hardware))
        self._rewards, self._decode = spec.rewards, spec.tokenizer.decode
        self._functions = RewardFunctions(spec.rewards, hardware)

    def score(self, request: RolloutRequest, unscored: UnscoredRollouts) -> Experience:
        assert request.discriminator is not None
        start, tokens = time.perf_counter(), unscored.branches.tokens
        self._sync_weights(request.discriminator)
        request = replace(request, contexts=request.contexts.repeat_interleave(request.kept, dim=0))
        total, ending_scores = torch.zeros(tokens.shape[:2]), {}
        for name, reward in self._rewards.items():
            # A reward of weight 0 is only logged, so it scores the endings and no completions.
            scores = self._scores(name, request, tokens if reward.weight else tokens[:, :1])
            total, ending_scores[name] = total + reward.weight * scores, scores[:, 0].clone()
        rewards = token_rewards(total, unscored.branches.endings, request.stride)
        seconds = time.perf_counter() - start
        return replace(
            unscored.experience, rewards=rewards, scorer_seconds=seconds, scores=ending_scores
        )

    def _scores(self, name: str, request: RolloutRequest, tokens: Tensor) -> Tensor:
        """Returns one reward's score of each branch, [B, P].

        The discriminator's score is its probability that the branch is the human ending. A user's
        reward is given each distinct branch once, as text.
        """
        if name == DISCRIMINATOR:
            return self._engine.scores(request.contexts, tokens, request.stride).cpu()
        unique = UniqueBranches.of(tokens)
        texts = list(map(self._decode, request.contexts.tolist()))
        contexts = [texts[row] for row in unique.rows.tolist()]
        endings = list(map(self._decode, unique.tokens.tolist()))
        return self._functions.score(name, contexts, endings)[unique.inverse]


class LocalRolloutWorkers:
    """One sampler and one scorer in the trainer's own process, for sweeps, tests and benchmarks."""

    def __init__(self, policy: Policy, spec: ScorerSpec, hardware: Hardware) -> None:
        self._sampler, self._scorer = SamplerWorker(policy, hardware), ScorerWorker(spec, hardware)

    def publish(self, weights: Tensor, version: int) -> Weights:
        return Weights(version, lambda: weights)

    def submit(self, request: RolloutRequest) -> Callable[[], Experience]:
        def result() -> Experience:
            unscored = self._sampler.sample(request)
            return (
                self._scorer.score(request, unscored)
                if request.discriminator
                else unscored.experience
            )

        return result
