"""`storyray generate`. It starts no Ray and unpickles nothing."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from storyray.data.sentences import split_text
from storyray.data.story import Story, clean
from storyray.endings.inference import ROWS_AT_ONCE, Completion, EndingModel
from storyray.endings.run import EndingRun
from storyray.errors import StoryrayError
from storyray.models.policy import Sampling
from storyray.storage import StoragePath

Context = str | Sequence[str]


@dataclass(frozen=True)
class Options:
    """The options of `generate`. It samples if given `temperature`, `top_k` or `top_p`.

    Otherwise it uses beam search. `count` is the number of endings for each context, and `beams` is
    by default the run's `decoding.beams`.
    """

    count: int = 1
    beams: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not all(n is None or 1 <= n <= ROWS_AT_ONCE for n in (self.count, self.beams)):
            raise StoryrayError(
                f"The numbers of endings and of beams must be from 1 to {ROWS_AT_ONCE}."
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
        if (self.temperature, self.top_k, self.top_p) == (None, None, None):
            return None
        return Sampling(self.temperature or 1.0, self.top_k, self.top_p or 1.0)


class EndingGenerator:
    """The ending generator of a run or an export, loaded into memory."""

    def __init__(self, run: str | StoragePath, stage: str | None = None) -> None:
        self._model = EndingModel(EndingRun.open(run), stage)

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
        return self._model.complete(stories, given.count, given.beams, given.sampling, given.seed)


def load(run: str | StoragePath, stage: str | None = None) -> EndingGenerator:
    """Loads a run or an export, to finish any number of stories.

    `stage` is `mle`, `adversarial` or `untuned`, and by default the last that has finished.
    """
    return EndingGenerator(run, stage)


def generate(
    run: str | StoragePath,
    contexts: str | Iterable[Context],
    *,
    stage: str | None = None,
    **options: Any,
) -> Iterator[Completion]:
    """Loads `run` and calls `EndingGenerator.generate` once."""
    Options(**options)  # a mistake is refused before a large model is loaded
    return EndingGenerator(run, stage).generate(contexts, **options)


def sentences_of(context: Context, origin: str) -> list[str]:
    """Returns a context as clean, checked sentences. `origin` names it in errors."""
    if isinstance(context, str):
        sentences = split_text(clean(context, origin))
    else:
        sentences = [text for sentence in context if (text := clean(sentence, origin))]
    return list(Story(tuple(sentences), origin).sentences)
