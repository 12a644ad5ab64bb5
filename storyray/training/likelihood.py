"""Phase 1: the generator learns from human text by maximum likelihood."""

import math

import torch

from storyray.data.preparation import HeldOut
from storyray.models.losses import likelihood_loss
from storyray.models.policy import Policy
from storyray.models.tokens import START
from storyray.runs.networks import Networks
from storyray.training.batches import Epochs
from storyray.training.learner import Learner, pretraining_rate
from storyray.training.phase import Workbench

_MEASURED_AT_ONCE = 64


class Likelihood:
    def __init__(self, bench: Workbench, policy: Policy) -> None:
        self._bench, self.policy = bench, policy
        mle = bench.settings.mle
        self._epochs = Epochs(bench.splits.train, len(policy.banned), bench.settings, bench.team)
        self._learner = Learner(policy, bench.team, mle.weight_decay)
        self.steps = min(mle.steps, math.ceil(mle.max_epochs * self._epochs.batches))
        self.state = {"generator": self._learner}

    def step(self, index: int) -> None:
        bench, batch = self._bench, self._epochs.batch(index)
        contexts, targets, keys = (
            part.to(bench.team.device) for part in (batch.contexts, batch.targets, batch.keys)
        )
        shortlist = batch.shortlist and batch.shortlist.to(bench.team.device)
        with bench.hardware.autocast():
            log_probs = self._learner.forward(contexts, targets, keys=keys, shortlist=shortlist)
        loss = likelihood_loss(log_probs)
        rate = pretraining_rate(bench.settings.mle.learning_rate, index, self.steps)
        norm = self._learner.update(loss / self._epochs.tokens_in_batch, rate)
        bench.meter.add("gradient_norm", norm)
        bench.meter.add("loss", loss, (batch.targets > START).sum())
        bench.meter.add("learning_rate", rate)

    def measure(self, held_out: HeldOut) -> dict[str, float]:
        return measure_perplexity(self._bench, self.policy, held_out)

    def save(self, networks: Networks) -> None:
        networks.save_policy("mle", self.policy)


@torch.no_grad()
def measure_perplexity(bench: Workbench, policy: Policy, held_out: HeldOut) -> dict[str, float]:
    """Of whole endings, in float32. `perplexity` is for each word, so that tokenizers compare."""
    corpus, team = held_out.corpus, bench.team
    mine = team.share(corpus.endings)
    loss = torch.zeros((), dtype=torch.float64, device=team.device)
    limit = bench.settings.data.max_context_tokens
    for contexts, endings in corpus.batches(mine, _MEASURED_AT_ONCE, limit):
        loss += likelihood_loss(policy(contexts.to(team.device), endings.to(team.device)))
    loss = team.sum(loss)
    return {
        "perplexity": float((loss / held_out.ending_words).exp()),
        "token_perplexity": float((loss / int(corpus.lengths(corpus.endings).sum())).exp()),
    }
