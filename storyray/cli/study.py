"""The commands of a blind study."""

from typing import Annotated

import typer

import storyray
from storyray.cli.options import AsJson
from storyray.cli.progress import say
from storyray.cli.tables import print_json, print_table
from storyray.data.story import printable

app = typer.Typer(
    help="Have people or a language model rate endings or narratives blind.", no_args_is_help=True
)

Study = Annotated[str, typer.Argument(metavar="STUDY", help="The --out of `study create`.")]


@app.command()
def create(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="Ending runs, or one narrative run.")
    ],
    out: Annotated[str, typer.Option(metavar="STUDY", help="A new folder.")],
    source: Annotated[
        str | None,
        typer.Option("--input", metavar="DATA", help="Contexts, in place of the test stories."),
    ] = None,
    stories: Annotated[
        int | None, typer.Option(help="100 to finish, or 10 narratives from each source.")
    ] = None,
    raters: Annotated[int | None, typer.Option(help="3 for endings, 20 for narratives.")] = None,
    stage: Annotated[
        list[str] | None,
        typer.Option(help="mle, adversarial or untuned; repeat it. By default the first two."),
    ] = None,
    samples: Annotated[int, typer.Option(help="Endings from each model for each story.")] = 1,
    temperature: Annotated[
        float | None, typer.Option(help="Sample, at this temperature; 1 for several samples.")
    ] = None,
    seed: int = 0,
) -> None:
    """Write blinded, shuffled sheets. By default they are as the run's paper designed them."""
    sheets = storyray.create_study(
        runs,
        out,
        data=source,
        stories=stories,
        raters=raters,
        seed=seed,
        stages=stage or (),
        samples=samples,
        temperature=temperature,
    )
    print(f"Give each rater their own sheets and the instructions from {sheets}.")
    print(f"Keep {sheets.with_name('key.json')} from them: it says which model wrote what.")


@app.command()
def rate(
    folder: Study,
    endpoint: Annotated[
        str, typer.Option(metavar="URL", help="An OpenAI-compatible API's base, ending in /v1.")
    ],
    model: Annotated[str, typer.Option(metavar="NAME", help="The server's name for the model.")],
    concurrency: Annotated[int, typer.Option(help="Requests at once.")] = 4,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for a reply.")] = 300,
    retries: Annotated[int, typer.Option(help="Further tries after a passing fault.")] = 6,
    api_key_env: Annotated[
        str | None,
        typer.Option(metavar="VARIABLE", help="The environment variable that holds the API key."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Have a language model answer the sheets, or resume doing so."""
    try:
        counts = storyray.rate_study(
            folder,
            endpoint,
            model,
            concurrency=concurrency,
            timeout=timeout,
            retries=retries,
            api_key_env=api_key_env,
        )
    except KeyboardInterrupt:
        say("Stopped. The same command goes on from the saved replies.")
        raise
    if as_json:
        print_json(counts)
        return
    print(f"{counts['answered']} rows have model-labelled answers, in {counts['file']}.")
    if bad := counts["bad_replies"]:
        print(f"{bad} bad replies held no clear answer. The same command asks about those again.")


@app.command()
def score(
    folder: Study,
    sheets: Annotated[
        list[str] | None,
        typer.Argument(help="Filled sheets, or a model's ratings; by default all in STUDY."),
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="Give leads over this one, not the first.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Read the ratings back, and print the scores."""
    from storyray.endings.evaluation.study_scores import tables
    from storyray.narrative.evaluation.study import narrative_tables

    metrics = storyray.score_study(folder, sheets or (), against=against)
    if as_json:
        print_json(metrics)
        return
    for rows in (narrative_tables if "sources" in metrics else tables)(metrics):
        print_table(rows)
        print()
    for model, count in metrics["model_labelled"].items():
        print(printable(f"{count} of {metrics['answered']} rows are model-labelled, by {model}."))
    if metrics["bad_replies"]:
        print(f"{metrics['bad_replies']} bad replies held no clear answer, and are left out.")
