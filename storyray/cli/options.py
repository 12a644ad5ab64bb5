"""Arguments that several commands take."""

from typing import Annotated

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Data = Annotated[str, typer.Argument(help="A file, a folder, a URI, a Hub data set, or `sample`.")]
RunFolder = Annotated[str, typer.Argument(help="A run folder, or its URI.")]
TrainingData = Annotated[
    str, typer.Option("--data", metavar="DATA", help="The stories to learn from.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings; `storyray settings` lists them."),
]
Reuse = Annotated[
    str | None, typer.Option("--from", metavar="RUN", help="Take this run's pre-training.")
]
Address = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Join this Ray cluster.")]
TrustFunctions = Annotated[
    bool,
    typer.Option("--trust-functions", help="Run reward functions that you have not trained with."),
]
