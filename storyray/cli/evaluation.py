"""The commands that say whether reinforcement learning helped."""

from typing import Annotated, Any

import typer

import storyray
from storyray.cli.options import AsJson
from storyray.cli.tables import print_json, print_table
from storyray.errors import StoryrayError

DEFAULT_JUDGE = "HuggingFaceTB/SmolLM2-360M"

Cloze = Annotated[str | None, typer.Option(metavar="DATA", help="Story Cloze items.")]
Judge = Annotated[bool, typer.Option("--judge", help=f"Have {DEFAULT_JUDGE} judge the endings.")]
JudgeModel = Annotated[str | None, typer.Option(metavar="MODEL", help="Judge with this model.")]
Space = Annotated[
    str | None, typer.Option(metavar="MODEL", help="Embed with this sentence encoder.")
]
Stories = Annotated[
    int | None,
    typer.Option(help="For the judge and the curve (200), or for each narrative method (500)."),
]
Gold = Annotated[
    str | None, typer.Option(metavar="DATA", help="Event clusters, in .gold files, for narratives.")
]
Untuned = Annotated[
    bool, typer.Option("--untuned", help="Also measure a pretrained generator before tuning.")
]
Temperatures = Annotated[
    str | None, typer.Option(metavar="LIST", help="Of the curve; 0.4,0.6,0.8,1 by default.")
]


def evaluate(
    context: typer.Context,
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="A run, its other seeds and its controls.")
    ],
    cloze: Cloze = None,
    judge: Judge = False,
    judge_model: JudgeModel = None,
    space: Space = None,
    stories: Stories = None,
    temperatures: Temperatures = None,
    gold: Gold = None,
    untuned: Untuned = False,
    as_json: AsJson = False,
) -> None:
    """Measure a run before and after reinforcement learning, and say whether it helped."""
    options = _given_options(context.params)
    if as_json:
        print_json(storyray.evaluate(*runs, **options))
        return
    from storyray.api.evaluate import compare_runs

    findings = compare_runs(runs, options)
    print(findings.verdict.sentence)
    for rows in findings.tables:
        print()
        print_table(rows)
    print("", *findings.notes, sep="\n")


def report(
    context: typer.Context,
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="One run or several.")],
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="By default report.html in the first run.")
    ] = None,
    cloze: Cloze = None,
    judge: Judge = False,
    judge_model: JudgeModel = None,
    space: Space = None,
    stories: Stories = None,
    temperatures: Temperatures = None,
    gold: Gold = None,
    untuned: Untuned = False,
) -> None:
    """Write one offline HTML page. With no evaluation option, it shows the last evaluation."""
    print(storyray.report(*runs, out=out, **_given_options(context.params)))


def _given_options(params: dict[str, Any]) -> dict[str, Any]:
    """Picks the evaluation options that the user gave out of a command's parameters."""
    options = {name: params[name] for name in ("cloze", "space", "stories", "gold")}
    options["judge"] = params["judge_model"] or (DEFAULT_JUDGE if params["judge"] else None)
    options["untuned"] = params["untuned"] or None
    if (temperatures := params["temperatures"]) is not None:
        try:
            options["temperatures"] = [float(part) for part in temperatures.split(",") if part]
        except ValueError:
            raise StoryrayError("Write --temperatures as numbers and commas: 0.5,1.") from None
    return {name: value for name, value in options.items() if value is not None}
