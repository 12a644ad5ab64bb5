"""The ratings that a reward is learned from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RatedEnding:
    """One rater's score of one ending. Only its order among a context's endings matters."""

    context: str
    ending: str
    rating: float
    model_labelled: bool = False
