"""`storyray evaluate` and `storyray report`. Neither starts Ray."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from storyray.data.sources import rereadable
from storyray.endings.evaluation.comparison import Comparison
from storyray.endings.evaluation.evaluator import Options, evaluate_runs
from storyray.endings.evaluation.results import Evaluation
from storyray.endings.evaluation.verdict import findings
from storyray.errors import StoryrayError
from storyray.evaluation.findings import Findings
from storyray.evaluation.run_group import setup_of
from storyray.narrative.evaluation.comparison import NarrativeComparison
from storyray.narrative.evaluation.evaluator import NarrativeEvaluation, NarrativeOptions
from storyray.narrative.evaluation.evaluator import evaluate_runs as evaluate_narrative_runs
from storyray.runs.files import write_atomically
from storyray.runs.run import Run
from storyray.storage import StoragePath, locate
from storyray.systems.opening import describe_changes
from storyray.systems.runs import open_run


class _System(NamedTuple):
    """How the runs of one system are evaluated."""

    options: type[Any]
    evaluate: Callable[..., list[Any]]
    load: Callable[[Any], Any]
    comparison: Any


_SYSTEMS = {
    "endings": _System(Options, evaluate_runs, Evaluation.saved, Comparison),
    "narrative": _System(
        NarrativeOptions, evaluate_narrative_runs, NarrativeEvaluation.saved, NarrativeComparison
    ),
}


def evaluate(run: str | StoragePath, *others: str | StoragePath, **options: Any) -> dict[str, Any]:
    """Evaluates `run`, and returns what `storyray evaluate --json` prints.

    `others` are further seeds of the same set-up, and its shuffled-reward controls. `options` are
    the fields of `Options` for the ending generator, and of `NarrativeOptions` for the narrative
    agent.
    """
    options = {name: rereadable(value) for name, value in options.items()}
    result = compare_runs([run, *others], options)
    return result.metrics | {"verdict": result.verdict.sentence, "helped": result.verdict.helped}


def compare_runs(paths: Sequence[str | StoragePath], options: Mapping[str, Any]) -> Findings:
    first, *others = runs = _open(paths)
    for run in others:
        changed = list(describe_changes(setup_of(first), setup_of(run)))
        if keys := changed if run.SYSTEM == first.SYSTEM else ["system"]:
            raise StoryrayError(
                f"{run.path} is not another seed or a control of {first.path}: they differ in "
                f"{', '.join(keys)}. `storyray report` shows different set-ups side by side."
            )
    (group,) = _compare(runs, options, reuse=False)
    return _findings(group)


def report(
    run: str | StoragePath,
    *others: str | StoragePath,
    out: str | Path | None = None,
    **options: Any,
) -> StoragePath:
    """Writes the HTML report, by default into the first run, and returns its path.

    With no `options` it shows each run's last evaluation, and measures only those that have none.
    """
    from storyray.endings.evaluation import report as endings
    from storyray.evaluation import report as pages  # matplotlib is slow to import
    from storyray.narrative.evaluation import report as narrative

    if "data" in options:
        raise StoryrayError("A report shows a run's own test stories. Give `data` to `evaluate`.")
    runs = _open([run, *others])
    page = runs[0].path / "report.html" if out is None else locate(out)
    if page.exists() and not (page.is_file() and pages.SIGNATURE.encode() in page.read_bytes()):
        raise StoryrayError(f"{page} exists and is not a report. Choose another --out.")
    sections = [
        endings.section(group) if isinstance(group, Comparison) else narrative.section(group)
        for group in _compare(runs, options, reuse=not options)
    ]
    write_atomically(page, pages.render(sections))
    return page


def _compare(
    runs: Sequence[Run[Any, Any]], options: Mapping[str, Any], reuse: bool
) -> list[Comparison | NarrativeComparison]:
    """Evaluates the runs and groups them by set-up. With `reuse`, saved evaluations are used."""
    names = {system: {f.name for f in fields(parts.options)} for system, parts in _SYSTEMS.items()}
    for name in options:
        if not any(name in names[run.SYSTEM] for run in runs):
            raise StoryrayError(f"--{name} is no option for a run of the {runs[0].SYSTEM} system.")
    groups: list[Comparison | NarrativeComparison] = []
    for system, parts in _SYSTEMS.items():
        own = [run for run in runs if system == run.SYSTEM]
        evaluations = {run: saved for run in own if reuse and (saved := parts.load(run))}
        if missing := [run for run in own if run not in evaluations]:
            given = parts.options(**{k: v for k, v in options.items() if k in names[system]})
            evaluations |= zip(missing, parts.evaluate(missing, given), strict=True)
        groups += parts.comparison.group(own, [evaluations[run] for run in own])
    return groups


def saved_findings(run: Run[Any, Any]) -> Findings | None:
    """Returns the findings of the run's last evaluation, if it has one. It measures nothing."""
    parts = _SYSTEMS[run.SYSTEM]
    evaluation = parts.load(run)
    return _findings(parts.comparison([run], [evaluation])) if evaluation else None


def _findings(group: Comparison | NarrativeComparison) -> Findings:
    return findings(group) if isinstance(group, Comparison) else group.findings()


def _open(paths: Sequence[str | StoragePath]) -> list[Run[Any, Any]]:
    return list(dict.fromkeys(open_run(path).require_not_export() for path in paths))
