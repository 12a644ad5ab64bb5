"""Spoils human endings in the ways that generators fail, as negatives for the discriminator.

A discriminator that sees only generated and mismatched endings learns that sharing words with the
context is human. It then prefers a copied sentence to the real ending, and teaches that.
"""

import random
import re
from collections import Counter
from collections.abc import Sequence

CORRUPTIONS = ("copied", "repeating", "name_swapped")

Story = Sequence[str]

_WORD = re.compile(r"\w+")
_PRONOUNS = {"he": "she", "she": "he", "his": "her", "him": "her", "her": "his"}
_OTHER_GENDER = _PRONOUNS | {old.title(): new.title() for old, new in _PRONOUNS.items()}
_NOT_NAMES = {*_PRONOUNS, "i", "it", "my", "the", "they", "we"}


def corrupt(story: Story, other: Story, rng: random.Random) -> list[str]:
    """Returns a wrong ending of each of the `CORRUPTIONS`. `other` lends its name.

    Where a story cannot be spoiled in some way, as when it names nobody, that is its own ending.
    """
    *context, ending = story
    renamed = with_name_of(other, story)
    if renamed == ending:
        renamed = _WORD.sub(lambda word: _OTHER_GENDER.get(word[0], word[0]), ending)
    return [_copied(context, ending, rng), _repeating(ending, rng), renamed]


def with_name_of(lender: Story, story: Story) -> str:
    """Returns the ending of `story`, with the first name of `lender` in place of its own."""
    own, lent = _names(story), _names(lender)
    used = [word for word in _WORD.findall(story[-1]) if word in own]
    if not (used and lent) or lent[0] in own:
        return story[-1]
    return _WORD.sub(lambda word: lent[0] if word[0] == used[0] else word[0], story[-1])


def _copied(context: Story, ending: str, rng: random.Random) -> str:
    """Returns a sentence of the context, whole or with its first words taken from the ending."""
    source, own = rng.choice(context or [ending]).split(), ending.split()
    kept = rng.choice([0, rng.randint(0, min(len(source) // 2, len(own) - 1))]) if own else 0
    return " ".join(own[:kept] + source[kept:])


def _repeating(ending: str, rng: random.Random) -> str:
    """Writes an earlier passage of the ending over a later one, so that its length is no clue."""
    spans = [match.span() for match in _WORD.finditer(ending)]
    if len(spans) < 3:
        return ending
    size = rng.randint(1, min(3, (len(spans) - 1) // 2))
    source = rng.randint(1, len(spans) - 2 * size)
    target = rng.choice([len(spans) - size, rng.randint(source + size, len(spans) - size)])
    passage = ending[spans[source][0] : spans[source + size - 1][1]]
    return ending[: spans[target][0]] + passage + ending[spans[target + size - 1][1] :]


def _names(story: Story) -> list[str]:
    """Returns the capitalised words that a story has more than once, and never in lower case."""
    counts = Counter(_WORD.findall(" ".join(story)))
    return [
        word
        for word, count in counts.items()
        if count > 1 and word[0].isupper() and word.lower() not in {*counts, *_NOT_NAMES}
    ]
