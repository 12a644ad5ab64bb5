"""Spoils human endings in the ways that generators fail, as negatives for the discriminator.

A discriminator that sees only generated and mismatched endings learns that sharing words with the
context is human. It then prefers a copied sentence to the real ending, and teaches that.
"""

import random
import re
from collections.abc import Sequence

CORRUPTIONS = ("copied", "repeating", "name_swapped")

Story = Sequence[str]

_WORD = re.compile(r"\w+")


def corrupt(story: Story, other: Story, rng: random.Random) -> list[str]:
    """Returns a wrong ending of each of the `CORRUPTIONS`. `other` lends its name.

    Where a story cannot be spoiled in some way, as when it has no name, that is its own ending.
    """
    *context, ending = story
    return [
        _copied(context, ending, rng),
        _repeating(ending, rng),
        _with_name(story, _name(other), unless_in=context),
    ]


def adapted(other: Story, story: Story) -> str:
    """Returns the ending of `other` with the name of `story`, so that only its sense is wrong."""
    return _with_name(other, _name(story))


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


def _name(story: Story) -> str | None:
    """Returns the first capitalised word of the ending that the context has too, such as He."""
    known = set(_WORD.findall(" ".join(story[:-1])))
    return next((w for w in _WORD.findall(story[-1]) if w[0].isupper() and w in known), None)


def _with_name(story: Story, name: str | None, unless_in: Story = ()) -> str:
    own = _name(story)
    if own is None or name is None or name in _WORD.findall(" ".join(unless_in)):
        return story[-1]
    return _WORD.sub(lambda match: name if match[0] == own else match[0], story[-1])
