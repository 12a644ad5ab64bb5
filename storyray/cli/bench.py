"""The `storyray bench` commands."""

from typing import Annotated, Any

import typer

import storyray
from storyray.cli.options import AsJson, Data, Overrides, RunFolder
from storyray.cli.tables import print_metrics

app = typer.Typer(help="Measure speed. Run these on an idle machine.", no_args_is_help=True)

Repeats = Annotated[int, typer.Option(min=1, help="How many times to time each side.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Torch threads for both sides.")]


@app.command()
def rollouts(
    run: RunFolder,
    repeats: Repeats = 5,
    threads: Threads = None,
    device: Annotated[str | None, typer.Option(help="cpu or cuda; by default the best.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time Monte Carlo rewards against the best published design, or `transformers`."""
    print_metrics(storyray.bench_rollouts(run, repeats, threads, device), as_json)


@app.command()
def credit(
    run: RunFolder,
    overrides: Overrides = None,
    seconds: Annotated[
        float, typer.Option(min=0, help="Training time for each method and seed.")
    ] = 30,
    seeds: Annotated[int, typer.Option(min=0, help="With 0, only variance is measured.")] = 3,
    batches: Annotated[int, typer.Option(min=2, help="Batches to estimate a variance from.")] = 16,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Compare the three ways of assigning credit on equal time, by variance and by reward."""
    options: dict[str, Any] = {"seconds": seconds, "seeds": seeds, "batches": batches}
    print_metrics(storyray.bench_credit(run, overrides or (), threads=threads, **options), as_json)


@app.command()
def scaling(run: RunFolder, repeats: Repeats = 8, as_json: AsJson = False) -> None:
    """Time a step through Ray against one process, and two reward pipelines against one."""
    print_metrics(storyray.bench_scaling(run, repeats), as_json)


@app.command()
def mle(
    run: RunFolder, repeats: Repeats = 5, threads: Threads = None, as_json: AsJson = False
) -> None:
    """Time maximum likelihood against a plain padded float32 loop."""
    print_metrics(storyray.bench_mle(run, repeats, threads), as_json)


@app.command()
def preparation(data: Data, as_json: AsJson = False) -> None:
    """Measure the time and memory of preparing a corpus, and one ten times its size."""
    print_metrics(storyray.bench_preparation(data), as_json)


@app.command()
def ddpg(
    overrides: Overrides = None,
    rounds: Annotated[int, typer.Option(min=1, help="Rounds of collecting and learning.")] = 4,
    as_json: AsJson = False,
) -> None:
    """Time the narrative recipe's DDPG against Stable-Baselines3's, on Pendulum."""
    print_metrics(storyray.bench_ddpg(rounds, tuple(overrides or ())), as_json)
