"""Holds the variety and the length of a policy's endings up, while its rewards pull them down.

Almost any reward is cheapest to win with one short, safe sentence for every story. So each floor
is a constraint, and its Lagrange multiplier is the price of a bonus that is added to the
advantages. A PI controller raises the price while the floor is broken (Stooke et al. 2020).
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean

import torch
from torch import Tensor, nn

from storyray.data.tokenizer import words_of
from storyray.endings.settings import AdversarialSettings
from storyray.training.meter import Mean

_WINDOW_UPDATES, _MAX_WINDOW = 16, 2048
_LATEST = 0.25  # of the window. Prices follow these alone, since a longer lag makes them swing
_FIRST_PRICES = (0.35, 0.1)
_PROPORTIONAL_GAINS = (2.0, 2.0)
_INTEGRAL_RATE = 0.5  # of the proportional term, in the time that the window takes to turn over
_PAID_LENGTH = 1.25  # of the starting mean. Words past it earn nothing, or padding would pay


class Floors(nn.Module):
    """Tensors of two values hold variety (distinct-2), and then length (in words)."""

    recent: Tensor
    initial: Tensor
    integrals: Tensor

    def __init__(
        self, settings: AdversarialSettings, length: int, decode: Callable[[list[int]], str]
    ) -> None:
        super().__init__()
        self._shares = torch.tensor([settings.min_variety, settings.min_length])
        self._decode, stories = decode, settings.batch_size // settings.group
        self.window = min(_WINDOW_UPDATES * stories, _MAX_WINDOW)
        """The number of recent stories on whose best endings variety and length are measured."""
        self.register_buffer("recent", torch.zeros(self.window, length, dtype=torch.long))
        self.register_buffer("initial", torch.ones(2))
        self.register_buffer("integrals", torch.tensor(_FIRST_PRICES))

    def start(self, endings: Tensor) -> None:
        """Takes the starting policy's best `endings` [window, T], which set both floors."""
        self.recent.copy_(endings)
        self.initial.copy_(self._measure(self.window)[1])

    def bonuses(self, endings: Tensor, best: Tensor) -> tuple[Tensor, dict[str, Mean]]:
        """Returns the bonus of each of `endings` [B, T], and adds `best` to the window.

        `best` [N, T] holds the first beam of each of the update's stories, over all trainers.
        """
        counts, measured = self._measure(int(_LATEST * self.window))
        proportional = torch.tensor(_PROPORTIONAL_GAINS) * (self._shares - measured / self.initial)
        prices = (self.integrals + proportional).clamp(min=0) * (self._shares > 0)
        paid_length = _PAID_LENGTH * float(self.initial[1])
        earned = [
            # A word's average worth is taken off, so that variety is not had by length alone.
            (
                _novelty(words, counts, 1) - float(self.initial[0]) * len(words),
                min(len(words), paid_length),
            )
            for words in self._words(endings)
        ]
        self.integrals.add_(_INTEGRAL_RATE * len(best) / self.window * proportional).clamp_(min=0)
        self.recent.copy_(torch.cat([self.recent, best])[-self.window :])
        names = ("variety_share", "length_share", "variety_price", "length_price")
        values = torch.cat([measured / self.initial, prices])
        return torch.tensor(earned) @ prices, dict(zip(names, map(Mean, values), strict=True))

    def _measure(self, latest: int) -> tuple[Counter[tuple[str, str]], Tensor]:
        """Returns the window's count of each bigram, and the variety and length of its `latest`."""
        endings = self._words(self.recent)
        counts = Counter(bigram for words in endings for bigram in set(pairwise(words)))
        novelty = fmean(_novelty(words, counts, 0) for words in endings[-latest:])
        length = fmean(map(len, endings[-latest:]))
        return counts, torch.tensor([novelty / max(length, 1), length]).clamp(min=1 / self.window)

    def _words(self, endings: Tensor) -> list[list[str]]:
        return [words_of(self._decode(row)) for row in endings.tolist()]


def _novelty(words: Sequence[str], counts: Counter[tuple[str, str]], uncounted: int) -> float:
    """Shares one point for each bigram among the endings that have it. They sum to distinct-2's."""
    return sum(1 / (counts[bigram] + uncounted) for bigram in dict.fromkeys(pairwise(words)))
