"""`storyray generate`. It starts no Ray and unpickles nothing."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from storyray.data.sentences import Context, sentences_of
from storyray.endings.inference import ROWS_AT_ONCE, UNTUNED, Completion, EndingModel
from storyray.endings.run import EndingRun
from storyray.endings.scoring import EndingScorer
from storyray.errors import StoryrayError
from storyray.models.policy import Sampling
from storyray.storage import StoragePath

_BEST_OF_TEMPERATURE = 0.7


@dataclass(frozen=True)
class Options:
    """The options of `generate`. It samples if given `temperature`, `top_k` or `top_p`.

    Otherwise it uses beam search. `count` is the number of endings for each context, and `beams` is
    by default the run's `decoding.beams`. `best_of` samples that many endings, at a temperature of
    0.7 by default, and keeps the `count` that the run's rewards like best.
    """

    count: int = 1
    beams: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0
    best_of: int | None = None

    def __post_init__(self) -> None:
        if not all(n is None or 1 <= n <= ROWS_AT_ONCE for n in (self.count, self.beams)):
            raise StoryrayError(
                f"The numbers of endings and of beams must be from 1 to {ROWS_AT_ONCE}."
            )
        if self.best_of is not None and not self.count <= self.best_of <= ROWS_AT_ONCE:
            raise StoryrayError(
                f"Best-of must be from {self.count}, the number of endings to keep, to "
                f"{ROWS_AT_ONCE}."
            )
        if self.top_k is not None and self.top_k < 1:
            raise StoryrayError("Top-k must be 1 or more.")
        if not (self.temperature is None or 0.01 <= self.temperature <= 100) or not (
            self.top_p is None or 0 < self.top_p <= 1
        ):
            raise StoryrayError(
                "The temperature must be from 0.01 to 100, and top-p above 0 and at most 1."
            )
        if self.sampling and self.beams is not None:
            raise StoryrayError("Beam search does not sample. Give beams, or sampling options.")

    @property
    def sampling(self) -> Sampling | None:
        if (self.temperature, self.top_k, self.top_p, self.best_of) == (None, None, None, None):
            return None
        default = _BEST_OF_TEMPERATURE if self.best_of else 1.0
        return Sampling(self.temperature or default, self.top_k, self.top_p or 1.0)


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
