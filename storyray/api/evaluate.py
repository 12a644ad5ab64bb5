"""`storyray evaluate` and `storyray report`. Neither starts Ray."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from storyray.errors import StoryrayError
from storyray.evaluation import exam
from storyray.evaluation.comparison import Comparison, Entry, setup_of
from storyray.evaluation.findings import Findings
from storyray.evaluation.narrative import exam as narrative_exam
from storyray.evaluation.narrative.comparison import NarrativeComparison
from storyray.evaluation.narrative.exam import NarrativeEvaluation, NarrativeOptions
from storyray.evaluation.results import Evaluation
from storyray.runs.endings import EndingRun
from storyray.runs.files import write_atomically
from storyray.runs.folder import Run
from storyray.runs.narrative import NarrativeRun
from storyray.runs.starting import differing
from storyray.runs.systems import open_run
from storyray.storage import Place, locate

R = TypeVar("R")
E = TypeVar("E")

_OPTIONS: dict[str, Any] = {"endings": exam.Options, "narrative": NarrativeOptions}


def evaluate(run: str | Place, *others: str | Place, **options: Any) -> dict[str, Any]:
    """What `storyray evaluate --json` prints. `options` are the fields of `Options` for the ending
    generator, and of `NarrativeOptions` for the narrative agent.

    `others` are further seeds of the same set-up, and its shuffled-reward controls.
    """
    found = examine([run, *others], options)
    return found.figures | {"verdict": found.verdict.sentence, "helped": found.verdict.helped}


def examine(paths: Sequence[str | Place], options: Mapping[str, Any]) -> Findings:
    runs = _open(paths)
    ours = setup_of(runs[0])
    for run in runs[1:]:
        theirs = setup_of(run)
        if keys := ["system"] if run.SYSTEM != runs[0].SYSTEM else list(differing(ours, theirs)):
            raise StoryrayError(
                f"{run.path} is not another seed or a control of {runs[0].path}: they differ in "
                f"{', '.join(keys)}. `storyray report` shows different set-ups side by side."
            )
    (found,) = _compare(runs, options, reuse=False)
    return Findings.of(found)


def report(
    run: str | Place, *others: str | Place, out: str | Path | None = None, **options: Any
) -> Place:
    """Writes the page, by default into the first run, and returns its path.

    With no `options` it shows each run's last evaluation, and measures only those that have none.
    """
    from storyray.evaluation import report as pages  # matplotlib is slow to import
    from storyray.evaluation.narrative import report as narrative_pages

    runs = _open([run, *others])
    page = runs[0].path / "report.html" if out is None else locate(out)
    if page.exists() and not (page.is_file() and pages.SIGNATURE.encode() in page.read_bytes()):
        raise StoryrayError(f"{page} exists and is not a report. Choose another --out.")
    sections = [
        pages.section(found) if isinstance(found, Comparison) else narrative_pages.section(found)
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

    writers = [run for run in runs if isinstance(run, EndingRun)]
    tellers = [run for run in runs if isinstance(run, NarrativeRun)]
    written = measured("endings", writers, Evaluation.saved, exam.evaluate_runs)
    told = measured("narrative", tellers, NarrativeEvaluation.saved, narrative_exam.evaluate_runs)
    return [
        *Comparison.group(list(map(Entry, writers, written))),
        *NarrativeComparison.group(tellers, told),
    ]


def _open(paths: Sequence[str | Place]) -> list[Run[Any, Any]]:
    return list(dict.fromkeys(open_run(path).require_whole() for path in paths))
