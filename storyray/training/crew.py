"""The samplers and scorers, as a trainer sees them."""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from storyray.config.rewards import DISCRIMINATOR, EndingReward
from storyray.data.tokenizer import Tokenizer
from storyray.errors import diverged
from storyray.models.branches import Branches, Distinct
from storyray.models.discriminator import Discriminator
from storyray.models.hardware import Hardware
from storyray.models.inference import Sampler, Scorer, token_rewards
from storyray.models.policy import Policy, Sampling
from storyray.rewards.panel import Panel


@dataclass(frozen=True)
class Weights:
    """A network's parameters after `version` updates of the adversarial phase."""

    version: int
    fetch: Callable[[], Tensor]
    tag: uuid.UUID = field(default_factory=uuid.uuid4)


@dataclass(frozen=True)
class Order:
    """A request for an ending to each context and, with a discriminator, for its rewards.

    It names the weights to use. So a sampler has no state that matters, and one that has just
    been restarted gives the same answer as any other.
    """

    contexts: Tensor  # [B, S]
    keys: Tensor  # [B]
    length: int
    temperature: float
    generator: Weights
    rollouts: int = 0
    discriminator: Weights | None = None
    stride: int = 1


@dataclass(frozen=True)
class Experience:
    endings: Tensor  # [B, T]
    log_probs: Tensor  # [B, T], as the sampler had them
    version: int
    """Of the weights that the sampler held."""
    sampler_seconds: float
    rewards: Tensor | None = None  # [B, T]
    scorer_seconds: float = 0.0
    scores: Mapping[str, Tensor] = field(default_factory=dict)
    """What each reward gave the endings themselves, before its weight. [B]."""

    @staticmethod
    def join(parts: Sequence["Experience"]) -> "Experience":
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
class Draft:
    """What passes from a sampler to a scorer."""

    experience: Experience
    branches: Branches


@dataclass(frozen=True)
class Judging:
    """What a scorer is made from."""

    discriminator: Discriminator
    rewards: Mapping[str, EndingReward]
    tokenizer: Tokenizer
    """The generator's."""


class Crew(Protocol):
    def publish(self, weights: Tensor, version: int) -> Weights:
        """Makes the output of `flatten_weights` available to orders."""

    def submit(self, order: Order) -> Callable[[], Experience]:
        """Starts on an order. Calling the result waits for it."""


class _Role:
    def __init__(self, replica: Sampler | Scorer) -> None:
        self._replica = replica
        self._held: Weights | None = None

    def _hold(self, weights: Weights) -> int:
        if self._held is None or self._held.tag != weights.tag:
            self._replica.load(weights.fetch())
            self._held = weights
        return self._held.version


class SamplerRole(_Role):
    _replica: Sampler

    def __init__(self, policy: Policy, hardware: Hardware) -> None:
        super().__init__(Sampler(policy, hardware))

    def sample(self, order: Order) -> Draft:
        start = time.perf_counter()
        version = self._hold(order.generator)
        how = order.length, Sampling(order.temperature), order.stride
        grown = self._replica.sample(order.contexts, order.keys, order.rollouts, *how)
        branches = Branches(grown.tokens.cpu(), grown.log_probs.cpu())
        # From logits that are not numbers, a draw gives padding.
        if not (branches.log_probs.isfinite().all() and branches.endings[:, 0].all()):
            raise diverged("a token's probability")
        seconds = time.perf_counter() - start
        return Draft(
            Experience(branches.endings.long(), branches.log_probs, version, seconds), branches
        )


class ScorerRole(_Role):
    _replica: Scorer

    def __init__(self, judging: Judging, hardware: Hardware) -> None:
        super().__init__(Scorer(judging.discriminator, hardware))
        self._rewards, self._decode = judging.rewards, judging.tokenizer.decode
        self._panel = Panel(judging.rewards, hardware.device)

    def score(self, order: Order, draft: Draft) -> Experience:
        assert order.discriminator is not None
        start, tokens = time.perf_counter(), draft.branches.tokens
        self._hold(order.discriminator)
        total, scores = torch.zeros(tokens.shape[:2]), {}
        for name, reward in self._rewards.items():
            # One that is only logged has no need of the completions.
            every = self._scores(name, order, tokens if reward.weight else tokens[:, :1])
            total, scores[name] = total + reward.weight * every, every[:, 0].clone()
        rewards = token_rewards(total, draft.branches.endings, order.stride)
        seconds = time.perf_counter() - start
        return replace(draft.experience, rewards=rewards, scorer_seconds=seconds, scores=scores)

    def _scores(self, name: str, order: Order, tokens: Tensor) -> Tensor:
        """[B, P]. A reward of the user's own is asked once about each different branch."""
        if name == DISCRIMINATOR:
            return self._replica.scores(order.contexts, tokens, order.stride).cpu()
        distinct = Distinct.of(tokens)
        texts = list(map(self._decode, distinct.tokens.tolist()))
        if self._rewards[name].reads == "story":
            contexts = list(map(self._decode, order.contexts.tolist()))
            rows = distinct.rows.tolist()
            texts = [f"{contexts[row]} {text}" for row, text in zip(rows, texts, strict=True)]
        return self._panel.score(name, texts)[distinct.copies]


class LocalCrew:
    """Both roles in the trainer's own process: the twin that the Ray crew is measured against."""

    def __init__(self, policy: Policy, judging: Judging, hardware: Hardware) -> None:
        self._sampler = SamplerRole(policy, hardware)
        self._scorer = ScorerRole(judging, hardware)

    def publish(self, weights: Tensor, version: int) -> Weights:
        return Weights(version, lambda: weights)

    def submit(self, order: Order) -> Callable[[], Experience]:
        def fill() -> Experience:
            draft = self._sampler.sample(order)
            return self._scorer.score(order, draft) if order.discriminator else draft.experience

        return fill
