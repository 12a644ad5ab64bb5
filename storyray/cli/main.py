"""The `storyray` command."""

import logging
import signal
import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer

import storyray
from storyray.cli import bench, cluster, evaluation, rewards, study
from storyray.cli.options import (
    Address,
    AsJson,
    Data,
    Overrides,
    Reuse,
    RunFolder,
    TrainingData,
    TrustFunctions,
)
from storyray.cli.output import open_standard_output
from storyray.cli.progress import ConsoleHandler, resumable, say
from storyray.cli.tables import print_json, print_results
from storyray.errors import StoryrayError, catching_memory_errors

app = typer.Typer(
    help="Train story generators with reinforcement learning on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
data_app = typer.Typer(help="Look at story files.", no_args_is_help=True)
app.add_typer(data_app, name="data")
app.add_typer(study.app, name="study")
app.add_typer(rewards.app, name="reward")
app.add_typer(bench.app, name="bench")


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as `ray job stop` sends
    log = logging.getLogger("storyray")
    log.addHandler(ConsoleHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        sys.stdout = open_standard_output()
        with catching_memory_errors():
            app(prog_name="storyray")
    except StoryrayError as error:
        say(f"Error: {error}", "red")
        sys.exit(1)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"storyray {storyray.__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    out: Annotated[str, typer.Option(metavar="RUN", help="The run folder.")] = "runs/demo",
) -> None:
    """Train on a small generated sample, and see whether RL makes more endings right."""
    with resumable() as show:
        result = storyray.demo(out, show)
    print_results(result.run.results)
    for completions in zip(*result.completions.values(), strict=True):
        print("\n" + " ".join(completions[0].context))
        for stage, completion in zip(result.completions, completions, strict=True):
            print(f"  {stage + ':':12} {completion.endings[0].text}")
    print("\nEndings to unseen stories that have the right name, thing and outcome:")
    for name, share in result.right.items():
        print(f"  {name + ':':12} {share:.0%}")
    print(f"\nThe run is in {out}. A grammar generated its stories, so it says nothing of quality.")
    print(f"Its report is {result.report}")


@app.command()
def train(
    recipe: Annotated[
        str, typer.Argument(help="A bundled name, such as cpu or narrative, or a YAML file.")
    ],
    data: TrainingData,
    out: Annotated[str, typer.Option(metavar="RUN", help="The run folder to make or resume.")],
    overrides: Overrides = None,
    reuse: Reuse = None,
    address: Address = None,
) -> None:
    """Train an ending generator or a narrative agent, or resume its run."""
    with resumable() as show:
        run = storyray.train(
            recipe, data, out, overrides or (), reuse=reuse, address=address, on_progress=show
        )
    print_results(run.results)


@app.command()
def generate(
    run: RunFolder,
    context: Annotated[str | None, typer.Argument(help="The story so far.")] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="The data.* settings that --input needs."),
    ] = None,
    source: Annotated[
        str | None, typer.Option("--input", metavar="DATA", help="Take the contexts from here.")
    ] = None,
    stage: Annotated[
        str | None, typer.Option(help="mle, adversarial or untuned; by default the last.")
    ] = None,
    count: Annotated[int, typer.Option("-n", help="Endings for each context.")] = 1,
    beams: Annotated[int | None, typer.Option(help="Beams to search with; 1 is greedy.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Sample, at this temperature.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from the k likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Nucleus sampling, with this mass.")] = None,
    seed: Annotated[int, typer.Option(help="The seed for sampling.")] = 0,
    best_of: Annotated[
        int | None,
        typer.Option(metavar="N", help="Sample N endings, and keep what the rewards like best."),
    ] = None,
    trust_functions: TrustFunctions = False,
    as_json: AsJson = False,
) -> None:
    """Write endings. Without a sampling option, they are the same each time."""
    words = [word for word in (context, *(overrides or ())) if word is not None]
    if len(words) != 1 if source is None else any("=" not in word for word in words):
        raise StoryrayError("Give either a context, in quotes, or --input DATA.")
    contexts = [s.context for s in storyray.read_stories(source, words)] if source else context
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    options: dict[str, Any] = {**sampling, "count": count, "beams": beams, "best_of": best_of}
    for completion in storyray.generate(
        run, contexts or "", stage=stage, trust_functions=trust_functions, **options
    ):
        if as_json:
            print_json(asdict(completion))
        else:
            print(*(ending.text for ending in completion.endings), sep="\n")


@app.command()
def narrate(
    run: RunFolder,
    count: Annotated[int, typer.Option("-n", help="Stories to tell.")] = 1,
    seed: Annotated[int, typer.Option(help="Another seed gives other stories.")] = 0,
    method: Annotated[str, typer.Option(help="agent, untrained, skipgram or random.")] = "agent",
    start: Annotated[str | None, typer.Option(help="How each story begins; any text.")] = None,
    topic: Annotated[str | None, typer.Option(help="Use only this topic's events.")] = None,
    partner: Annotated[
        str | None, typer.Option("--with", metavar="RUN", help="Take turns with this run's agent.")
    ] = None,
    turn: Annotated[int, typer.Option(help="Events in each turn.")] = 2,
    ending: Annotated[
        str | None, typer.Option(metavar="RUN", help="This generator writes the last sentence.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Build new stories from the events of a narrative run, one story to a line."""
    options: dict[str, Any] = {"seed": seed, "method": method, "start": start, "topic": topic}
    for story in storyray.narrate(run, count, partner=partner, turn=turn, ending=ending, **options):
        if as_json:
            print_json({"events": story})
        else:
            print(*story)


@app.command()
def export(
    run: RunFolder,
    out: Annotated[str, typer.Argument(metavar="DIR", help="A new folder.")],
    stage: Annotated[
        str | None, typer.Option(help="mle or adversarial; by default the last.")
    ] = None,
) -> None:
    """Write a model folder to share, with a model card."""
    print(storyray.export(run, out, stage=stage))


app.command()(rewards.score)
app.command()(evaluation.evaluate)
app.command()(evaluation.report)
app.command()(cluster.tune)
app.command()(cluster.doctor)
app.command()(cluster.workspace)


@app.command()
def settings(
    recipe: Annotated[str, typer.Argument(help="A bundled name or a YAML file.")] = "cpu",
) -> None:
    """List every setting, with its meaning and its value in a recipe."""
    from storyray.config.reference import describe
    from storyray.systems.recipes import load_settings

    print(describe(load_settings(recipe)))


@data_app.command()
def show(data: Data, overrides: Overrides = None, as_json: AsJson = True) -> None:
    """Print each story as it was read, one JSON object to a line. It takes the data.* settings."""
    from storyray.data.reading import data_settings, first_stories, read_whole_stories
    from storyray.data.records import as_record

    settings = data_settings(overrides or ())
    for story in first_stories(read_whole_stories(data, settings), settings.max_stories):
        print_json(as_record(story))
