"""`storyray evaluate` and `storyray report`. Neither starts Ray."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from storyray.endings.evaluation import evaluator as ending_evaluator
from storyray.endings.evaluation.comparison import Comparison, EvaluatedRun
from storyray.endings.evaluation.results import Evaluation
from storyray.endings.evaluation.verdict import findings
from storyray.endings.run import EndingRun
from storyray.errors import StoryrayError
from storyray.evaluation.findings import Findings
from storyray.evaluation.saved import setup_of
from storyray.narrative.evaluation import evaluator as narrative_evaluator
from storyray.narrative.evaluation.comparison import NarrativeComparison
from storyray.narrative.evaluation.evaluator import NarrativeEvaluation, NarrativeOptions
from storyray.narrative.run import NarrativeRun
from storyray.runs.files import write_atomically
from storyray.runs.run import Run
from storyray.storage import StoragePath, locate
from storyray.systems.opening import describe_changes
from storyray.systems.runs import open_run

R = TypeVar("R")
E = TypeVar("E")

_OPTIONS: dict[str, Any] = {"endings": ending_evaluator.Options, "narrative": NarrativeOptions}


def evaluate(run: str | StoragePath, *others: str | StoragePath, **options: Any) -> dict[str, Any]:
    """What `storyray evaluate --json` prints. `options` are the fields of `Options` for the ending
    generator, and of `NarrativeOptions` for the narrative agent.

    `others` are further seeds of the same set-up, and its shuffled-reward controls.
    """
    found = compare_runs([run, *others], options)
    return found.figures | {"verdict": found.verdict.sentence, "helped": found.verdict.helped}


def compare_runs(paths: Sequence[str | StoragePath], options: Mapping[str, Any]) -> Findings:
    runs = _open(paths)
    ours = setup_of(runs[0])
    for run in runs[1:]:
        theirs = setup_of(run)
        if (
            keys := ["system"]
            if run.SYSTEM != runs[0].SYSTEM
            else list(describe_changes(ours, theirs))
        ):
            raise StoryrayError(
                f"{run.path} is not another seed or a control of {runs[0].path}: they differ in "
                f"{', '.join(keys)}. `storyray report` shows different set-ups side by side."
            )
    (found,) = _compare(runs, options, reuse=False)
    return findings(found) if isinstance(found, Comparison) else found.findings()


def report(
    run: str | StoragePath,
    *others: str | StoragePath,
    out: str | Path | None = None,
    **options: Any,
) -> StoragePath:
    """Writes the page, by default into the first run, and returns its path.

    With no `options` it shows each run's last evaluation, and measures only those that have none.
    """
    from storyray.endings.evaluation import report as ending_pages
    from storyray.evaluation import report as pages  # matplotlib is slow to import
    from storyray.narrative.evaluation import report as narrative_pages

    runs = _open([run, *others])
    page = runs[0].path / "report.html" if out is None else locate(out)
    if page.exists() and not (page.is_file() and pages.SIGNATURE.encode() in page.read_bytes()):
        raise StoryrayError(f"{page} exists and is not a report. Choose another --out.")
    sections = [
        ending_pages.section(found)
        if isinstance(found, Comparison)
        else narrative_pages.section(found)
        for found in _compare(runs, options, reuse=not options)
    ]
    write_atomically(page, pages.render(sections))
    return page


def _compare(
    runs: Sequence[Run[Any, Any]], options: Mapping[str, Any], reuse: bool
) -> list[Comparison | NarrativeComparison]:
    """One for each set-up."""
    known = {system: [each.name for each in fields(kind)] for system, kind in _OPTIONS.items()}
    for name in options:
        if not any(name in known[run.SYSTEM] for run in runs):
            raise StoryrayError(f"--{name} is no option for a run of the {runs[0].SYSTEM} system.")

    def measured(
        system: str, own: list[R], saved: Callable[[R], E | None], measure: Callable[..., list[E]]
    ) -> list[E]:
        found = {run: each for run in own if reuse and (each := saved(run))}
        if fresh := [run for run in own if run not in found]:
            chosen = _OPTIONS[system](**{n: options[n] for n in known[system] if n in options})
            found |= zip(fresh, measure(fresh, chosen), strict=True)
        return [found[run] for run in own]

    ending_runs = [run for run in runs if isinstance(run, EndingRun)]
    narrative_runs = [run for run in runs if isinstance(run, NarrativeRun)]
    written = measured("endings", ending_runs, Evaluation.saved, ending_evaluator.evaluate_runs)
    told = measured(
        "narrative", narrative_runs, NarrativeEvaluation.saved, narrative_evaluator.evaluate_runs
    )
    return [
        *Comparison.group(list(map(EvaluatedRun, ending_runs, written))),
        *NarrativeComparison.group(narrative_runs, told),
    ]


def _open(paths: Sequence[str | StoragePath]) -> list[Run[Any, Any]]:
    return list(dict.fromkeys(open_run(path).require_not_export() for path in paths))
