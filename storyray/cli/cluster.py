"""The commands for sweeps and clusters."""

from typing import Annotated

import typer

import storyray
from storyray.cli.options import Address, AsJson, Overrides, Reuse, TrainingData
from storyray.cli.progress import console, resumable
from storyray.cli.tables import print_json, print_table


def tune(
    sweep: Annotated[str, typer.Argument(help="A bundled name, such as smoke, or a YAML file.")],
    data: TrainingData,
    out: Annotated[str, typer.Option(metavar="DIR", help="The sweep's folder, to make or resume.")],
    overrides: Overrides = None,
    reuse: Reuse = None,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Search a space of settings, or resume the search. It writes DIR/best.yaml, a recipe."""
    with resumable() as show:
        result = storyray.tune(
            sweep, data, out, overrides or (), reuse=reuse, address=address, on_progress=show
        )
    if as_json:
        print_json(result.as_json())
        return
    print_table(result.table())
    print(f"\n{result.headline}")
    print(f"Its recipe is {result.folder / 'best.yaml'}, beside report.html.")


def doctor(
    storage: Annotated[
        str | None,
        typer.Option("--storage", "--out", metavar="DIR", help="Where runs will be kept."),
    ] = None,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Check every node of a cluster, or this machine, and say how to mend what fails."""
    report = storyray.doctor(storage, address=address)
    if as_json:
        print_json(report)
    else:
        checks = report["checks"]
        print_table(
            [[c["node"], c["check"], "ok" if c["ok"] else "FAILED", c["detail"]] for c in checks]
        )
    if not any(check["check"] == "storage" for check in report["checks"]):
        console.print("Storage was not checked. Give --storage s3://BUCKET, or a shared folder.")
    if not report["ok"]:
        raise typer.Exit(1)


def workspace(folder: Annotated[str, typer.Argument(help="A new folder.")]) -> None:
    """Copy storyray and its cluster files into a folder to submit jobs from, with no clone."""
    print(storyray.workspace(folder))
