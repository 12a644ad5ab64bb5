"""Chooses which model of a reinforcement-learning phase to keep."""

import logging
import math
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor, nn

from storyray.models.weights import add_prefix, assign, strip_prefix, trainable
from storyray.runs.metrics import PROBLEMS

log = logging.getLogger(__name__)

Metrics = Mapping[str, float]

# A saturated discriminator says nothing against the generator. A narrative agent normally begins
# with degenerate two-event stories, so that flag disqualifies a step but has no warning.
# Nor has `bland`, which the floors' prices normally mend within a few steps.
DISQUALIFYING = ("bland", "collapsed", "drifted", "flat", "degenerate")


class BestModelTracker:
    """Keeps the latest weights that validation cannot tell from the best. Step 0 competes too.

    A model is kept if it has no problem such as a collapse, scores at least as well as step 0,
    and is as good as the best so far. It is as good when the top of its 95% interval (the metric
    with `_high` after its name) reaches the best score, so that noise does not do the choosing.
    """

    def __init__(
        self,
        network: nn.Module,
        metric: str,
        find_problems: Callable[[Metrics, Metrics], Mapping[str, bool]],
        own_rewards: Collection[str],
        keep_last: bool = False,
        on_restore: Callable[[], None] = lambda: None,
    ) -> None:
        """`network` must hold the weights of step 0. `find_problems` is given a validation's
        metrics and those of step 0, and says which problems are present."""
        self._network, self._metric, self._find_problems = network, metric, find_problems
        self._own_rewards, self._keep_last, self._on_restore = own_rewards, keep_last, on_restore
        self._step, self._score, self._weights = 0, -math.inf, self._snapshot()
        self._initial_weights = self._weights if own_rewards else {}
        self._initial_metrics: Metrics = {}
        self._reported: set[str] = set()

    def start(self, metrics: Metrics) -> None:
        """Records the validation metrics of step 0."""
        self._initial_metrics, self._score = metrics, metrics[self._metric]

    def check(self, step: int, metrics: Metrics) -> dict[str, float]:
        """Returns 1 or 0 for each problem, and warns the first time that one is present."""
        problems = self._find_problems(metrics, self._initial_metrics)
        for name, present in problems.items():
            if present and name in PROBLEMS and name not in self._reported:
                self._reported.add(name)
                log.warning(PROBLEMS[name].format(step=step))
        return {name: float(present) for name, present in problems.items()}

    def update(self, step: int, metrics: Metrics) -> None:
        """Keeps the current weights if they qualify. `metrics` include the flags of `check`."""
        score = metrics[self._metric]
        sound = not any(metrics.get(name) for name in DISQUALIFYING)
        above_start = score >= self._initial_metrics.get(self._metric, -math.inf)
        if sound and above_start and metrics.get(f"{self._metric}_high", score) >= self._score:
            self._step, self._score, self._weights = step, max(score, self._score), self._snapshot()

    def finalize(self, steps: int, test: Callable[[], Metrics]) -> dict[str, float]:
        """Loads the chosen weights into the network, and returns their `test` metrics."""
        step, weights = (
            (steps, self._snapshot()) if self._keep_last else (self._step, self._weights)
        )
        before = {}
        if self._own_rewards:
            self._restore(self._initial_weights)
            initial = test()
            before = {f"reward/{n}_before": initial[f"reward/{n}"] for n in self._own_rewards}
        if step == 0:
            log.warning(
                "No step did better than the model that this phase began with, so it stays."
            )
        elif step < steps:
            log.info(f"Keeping the model of step {step}, the best on the validation stories.")
        self._restore(weights)
        return {**test(), **before, "kept_step": step}

    def state_dict(self) -> dict[str, Tensor]:
        numbers = {
            "step": self._step,
            "score": self._score,
            **{f"initial.{name}": value for name, value in self._initial_metrics.items()},
        }
        tensors = {name: torch.tensor(x, dtype=torch.float64) for name, x in numbers.items()}
        return tensors | add_prefix("weights", self._weights)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._step, self._score = int(state["step"]), float(state["score"])
        self._initial_metrics = {
            name: float(x) for name, x in strip_prefix("initial", state).items()
        }
        self._weights = strip_prefix("weights", state)

    def _snapshot(self) -> dict[str, Tensor]:
        weights = trainable(self._network).items()
        return {name: value.detach().to("cpu", copy=True) for name, value in weights}

    def _restore(self, weights: Mapping[str, Tensor]) -> None:
        assign(trainable(self._network), weights)
        self._on_restore()
