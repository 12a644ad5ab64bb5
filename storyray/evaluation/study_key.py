"""What the keys of all studies have in common."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from storyray.errors import StoryrayError
from storyray.evaluation.study_answers import read_texts
from storyray.evaluation.study_questions import Answer, Question, Texts

FORMAT = 2


@dataclass(frozen=True, kw_only=True)
class StudyKey(ABC):
    """A study's `key.json`, which says what each item is. An item is a row of one rater's sheet.

    Item names are unique across the sheets, so that files can be renamed or merged.
    """

    format: int = FORMAT
    texts: dict[str, Texts] = field(default_factory=dict)
    """The texts of one item or more for each subject. A key of format 1 has none."""

    @property
    @abstractmethod
    def questions(self) -> dict[str, Question]:
        """What each item asks."""

    @property
    @abstractmethod
    def subjects(self) -> dict[str, Hashable]:
        """What each item is about. Items that put one thing to several raters share a subject."""

    def texts_of(self, items: Iterable[str], sheets: Path) -> dict[Hashable, tuple[str, Texts]]:
        """Returns an item and its texts for each subject of `items`."""
        texts, subjects = self.texts or read_texts(self.questions, sheets), self.subjects
        known = {subjects[item]: (item, texts[item]) for item in reversed(texts)}
        for item in (items := list(items)):
            if subjects[item] not in known:
                raise StoryrayError(
                    f"No sheet in {sheets} has the text of item {item}, and nor has the key. Put "
                    "back a sheet with all its columns, saved as CSV UTF-8 or as .xlsx."
                )
        return {subjects[item]: known[subjects[item]] for item in items}

    def count_rows(self, answers: Sequence[Answer]) -> dict[str, int]:
        """Counts the answered and the blank rows. A model's answer serves every rater's row."""
        subjects, rows = self.subjects, {(answer.item, answer.model) for answer in answers}
        by_models = {subjects[item] for item, model in rows if model}
        blank = sum(
            (item, None) not in rows and subject not in by_models
            for item, subject in subjects.items()
        )
        return {"answered": len(rows), "blank": blank}
