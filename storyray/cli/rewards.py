"""The commands that learn rewards and apply them."""

from dataclasses import asdict
from typing import Annotated

import typer

import storyray
from storyray.cli.evaluation import DEFAULT_JUDGE
from storyray.cli.options import AsJson, RunFolder, TrustFunctions
from storyray.cli.tables import print_json, print_metrics

app = typer.Typer(help="Learn a reward from ratings.", no_args_is_help=True)

_COLUMN_WIDTH = 8


@app.command()
def fit(
    ratings: Annotated[
        list[str],
        typer.Argument(
            metavar="RATINGS...", help="Studies, or files with a context, ending and rating."
        ),
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="A new folder.")],
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Read stories with this language model.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Learn a reward from ratings, and print its agreement with them on held-out stories."""
    from storyray.storage import locate

    print_metrics(storyray.fit_reward(ratings, out, base=base), as_json)
    if not as_json:
        print("\nAgreement is measured among the endings of each story, with that story held out.")
        print(f"To train with this reward, set rewards.NAME.model={locate(out)}")


def score(
    run: RunFolder,
    source: Annotated[str, typer.Option("--input", metavar="DATA", help="The stories to score.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="`rewards` and `data` settings."),
    ] = None,
    stage: Annotated[
        str | None, typer.Option(help="mle or adversarial; by default the last.")
    ] = None,
    judge: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help=f"Also ask a judge, such as {DEFAULT_JUDGE}."),
    ] = None,
    trust_functions: TrustFunctions = False,
    as_json: AsJson = False,
) -> None:
    """Print what a run's rewards give the ending of each story."""
    scores = storyray.score(
        run, source, overrides or (), stage=stage, judge=judge, trust_functions=trust_functions
    )
    for index, each in enumerate(scores):
        if as_json:
            print_json(asdict(each))
            continue
        # The widths come from the names alone, so that a row is printed as soon as it is known.
        columns = [("total", each.total), ("discriminator", each.discriminator)]
        columns += each.rewards.items()
        if judge is not None:
            columns.append(("judge", each.judge))
        if index == 0:
            print(*(name.rjust(_COLUMN_WIDTH) for name, _ in columns), "ending", sep="  ")
        cells = (
            ("-" if value is None else f"{value:.3f}").rjust(max(len(name), _COLUMN_WIDTH))
            for name, value in columns
        )
        print(*cells, each.ending, sep="  ")
