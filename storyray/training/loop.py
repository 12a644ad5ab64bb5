"""The ending generator's three phases, as lessons of a course."""

from collections.abc import Callable, Mapping

from storyray.config.endings import ResourceSettings
from storyray.data.preparation import Splits
from storyray.models.beam import beam_search
from storyray.models.hardware import Hardware
from storyray.models.policy import Policy
from storyray.runs.endings import EndingRun
from storyray.training.adversarial import Adversarial
from storyray.training.course import Course, Lesson
from storyray.training.crew import Crew, Judging
from storyray.training.discrimination import Discrimination
from storyray.training.likelihood import Likelihood
from storyray.training.making import new_discriminator, new_policy
from storyray.training.meter import Meter
from storyray.training.phase import Phase, Workbench
from storyray.training.progress import Progress, format_sample
from storyray.training.team import Team
from storyray.training.watch import Keeper, Watch


class Trainer:
    """One of the team."""

    def __init__(
        self,
        run: EndingRun,
        splits: Splits,
        team: Team,
        hire: Callable[[Policy, Judging], Crew],
        report: Callable[[Progress], None],
    ) -> None:
        """`hire` is called once, when a crew is first needed, with networks of the right shapes."""
        self._run, self._report, self._tokenizer = run, report, run.tokenizer
        settings = run.settings
        hardware = Hardware.detect(team.device, settings.precision)
        self._bench = Workbench(settings, splits, team, hardware, Meter(team))
        self._hire = hire
        self._crew: Crew | None = None

    def train(self, resumed: bool = False, until: str | None = None) -> None:
        Course(self._run, self._bench.team, self._report).follow(self._lesson, resumed, until)

    def _lesson(self, name: str, start: int) -> Lesson:
        bench, phase = self._bench, self._phase(name, start)
        watch = (
            Keeper(bench, phase, self._tokenizer, self._run.space, self._run.metric_version)
            if isinstance(phase, Adversarial)
            else Watch(bench, phase)
        )
        return _WatchedPhase(bench, phase, watch, self._run)

    def _phase(self, name: str, start: int) -> Phase:
        bench, networks = self._bench, self._run.networks
        if name == "mle":
            return Likelihood(bench, new_policy(bench.settings, self._tokenizer))
        policy = networks.load_policy("mle")
        if name == "discriminator":
            network = new_discriminator(bench.settings, policy, self._tokenizer, bench.splits.train)
        else:
            network = networks.load_discriminator("mle")
        judging = Judging(network, bench.settings.rewards, self._tokenizer)
        self._crew = self._crew or self._hire(policy, judging)
        kind = Discrimination if name == "discriminator" else Adversarial
        return kind(bench, policy, network, self._crew, start)


class _WatchedPhase(Lesson):
    def __init__(self, bench: Workbench, phase: Phase, watch: Watch, run: EndingRun) -> None:
        self._bench, self._phase, self._watch = bench, phase, watch
        self._networks, self._tokenizer = run.networks, run.tokenizer
        self.steps, self.every, self.meter = phase.steps, watch.every, bench.meter
        self.state = {**phase.state, **watch.state}

    def begin(self) -> dict[str, float]:
        return self._watch.begin()

    def step(self, index: int) -> None:
        self._phase.step(index)

    def figures(self, steps: int) -> dict[str, float]:
        metrics = self.meter.read(steps)
        return metrics | idle_shares(metrics, self._bench.settings.resources)

    def validate(self, done: int) -> dict[str, float]:
        return self._watch.validate(done)

    def consider(self, done: int, figures: Mapping[str, float]) -> None:
        self._watch.consider(done, figures)

    def sample(self) -> str:
        held_out, limits = self._bench.splits.validation, self._bench.settings.data
        context = held_out.corpus.contexts(held_out.corpus.endings[:1], limits.max_context_tokens)
        device = self._bench.team.device
        best = beam_search(self._phase.policy, context.to(device), 1, limits.ending_length)
        ending = self._tokenizer.decode(best.tokens[0, 0].tolist())
        return format_sample(held_out.stories[0][-2], ending)

    def conclude(self) -> dict[str, float]:
        return self._watch.conclude()

    def save(self) -> None:
        self._phase.save(self._networks)


def idle_shares(metrics: Mapping[str, float], resources: ResourceSettings) -> dict[str, float]:
    """The share of a step in which each role had nothing to do. Add to the least idle role."""
    if "seconds/waiting" not in metrics:
        return {}
    step, trainers = metrics["seconds/step"], resources.trainers.count
    busy = {  # the seconds are for each trainer's share of the work
        "samplers": metrics["seconds/sampling"] * trainers / resources.samplers.count,
        "scorers": metrics["seconds/scoring"] * trainers / resources.scorers.count,
        "trainers": step - metrics["seconds/waiting"],
    }
    return {f"idle/{role}": max(0, 1 - seconds / step) for role, seconds in busy.items()}
