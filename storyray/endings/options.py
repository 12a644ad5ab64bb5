"""The options that say how endings are written, checked before any model is loaded."""

from dataclasses import dataclass

from storyray.endings.inference import ROWS_AT_ONCE
from storyray.errors import StoryrayError
from storyray.models.policy import Sampling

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
