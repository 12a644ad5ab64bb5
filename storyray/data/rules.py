"""The versions of the rules by which files become sentences and stories are held out.

A run keeps the version that it began with, and so does every run that reuses its models. Under
another, its data would have another fingerprint, or its test stories would be trained on. So a
change to how an accepted file is read or split needs a new version here.
"""

import re
from dataclasses import dataclass

from storyray.config.data import EndingSize, ReadingSettings
from storyray.data.sentences import split_text

CURRENT_RULES = 2

_SPLIT_WORDS = {
    "training": "train(?:ing)?",
    "validation": "val|valid|validation|eval|evaluation|dev",
    "test": "test(?:ing)?|h[eo]ld[_. -]?out",
}
# A word of a name, as in `eval`, `ood_test`, `test2`, `testset` and `storyDev`.
_SPLIT_NAME = re.compile(
    "(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:{})(?i:set|data)?(?![a-z])".format(
        "|".join(f"(?P<{split}>{words})" for split, words in _SPLIT_WORDS.items())
    )
)


@dataclass(frozen=True)
class Reading:
    """All that decides which stories a source gives."""

    settings: ReadingSettings = ReadingSettings()  # noqa: RUF009 (it is frozen)
    rules: int = CURRENT_RULES
    ending: EndingSize | None = None
    """The size of a whole story's ending, or None if the stories need no ending."""
    stream: bool = False
    """Whether a Hub data set is fetched only as far as it is read."""
    keep_columns: bool = False
    """Whether each story keeps the other columns of its row."""

    @property
    def first_version(self) -> bool:
        """Whether it reads as format 1 did, which had none of the settings and no given splits."""
        return self.rules == 1

    def split_text(self, text: str) -> list[str]:
        return split_text(text, self.rules == 1)


def split_named(name: str) -> str:
    """Returns `training`, `validation` or `test` by the last such word of `name`, or else ''."""
    return next((str(word.lastgroup) for word in reversed([*_SPLIT_NAME.finditer(name)])), "")


def is_split_name(name: str) -> bool:
    """Whether `name` is the name of a split and no more."""
    return _SPLIT_NAME.fullmatch(name.strip()) is not None
