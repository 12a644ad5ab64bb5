"""`storyray generate`. It starts no Ray and unpickles nothing."""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any

from storyray.data.sentences import Context, sentences_of
from storyray.endings.inference import UNTUNED, Completion, EndingModel
from storyray.endings.options import Options
from storyray.endings.run import EndingRun
from storyray.endings.scoring import EndingScorer
from storyray.storage import StoragePath


class EndingGenerator:
    """The ending generator of a run or an export, loaded into memory."""

    def __init__(
        self, run: str | StoragePath, stage: str | None = None, trust_functions: bool = False
    ) -> None:
        self._run, self._stage, self._trust_functions = EndingRun.open(run), stage, trust_functions
        self._model = EndingModel(self._run, stage)

    @cached_property
    def _scorer(self) -> EndingScorer:
        stage = None if self._stage == UNTUNED else self._stage
        return EndingScorer(self._run, stage, self._trust_functions, only_weighted=True)

    def finish(self, story: Context, **options: Any) -> str:
        """Returns the best of the endings that `generate` writes with these `options`."""
        (completion,) = self.generate([story], **options)
        return completion.endings[0].text

    def generate(self, contexts: str | Iterable[Context], **options: Any) -> Iterator[Completion]:
        """Writes endings, best first, for each context, which is a text or a list of sentences.

        `options` are the fields of `Options`.
        """
        given = Options(**options)
        numbered = enumerate([contexts] if isinstance(contexts, str) else contexts, start=1)
        stories = (sentences_of(context, f"Context {number}") for number, context in numbered)
        complete = partial(self._model.complete, stories, sampling=given.sampling, seed=given.seed)
        if given.best_of is None:
            return complete(given.count, given.beams)
        return self._scorer.keep_best(complete(given.best_of, scored=False), given.count)


def load(
    run: str | StoragePath, stage: str | None = None, *, trust_functions: bool = False
) -> EndingGenerator:
    """Loads a run or an export, to finish any number of stories.

    `stage` is `mle`, `adversarial` or `untuned`, and by default the last that has finished.
    `trust_functions` lets `best_of` run reward functions that you have not trained with.
    """
    return EndingGenerator(run, stage, trust_functions)


def generate(
    run: str | StoragePath,
    contexts: str | Iterable[Context],
    *,
    stage: str | None = None,
    trust_functions: bool = False,
    **options: Any,
) -> Iterator[Completion]:
    """Loads `run` and calls `EndingGenerator.generate` once."""
    Options(**options)  # a mistake is refused before a large model is loaded
    return EndingGenerator(run, stage, trust_functions).generate(contexts, **options)
