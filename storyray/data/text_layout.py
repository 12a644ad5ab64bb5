"""Works out how a text file lays out its stories, and asks where that is ambiguous."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from statistics import fmean
from typing import NamedTuple, NoReturn

from storyray.data import prose
from storyray.data.lines import SAMPLE_LINES, Blocks, Line, breaks_inside_sentences, runs
from storyray.data.rules import Reading
from storyray.data.story import clean
from storyray.errors import StoryrayError

_MAX_GROUP_LINES = 8
_MIN_COLLECTION = 20  # so many lines or blocks, each like a whole story, are not one story
_MANY_PARAGRAPHS = 90
_TITLE_PATTERNS = (
    r"^#\s",
    r"^##\s",
    "^#",
    "^[A-Z][^a-z.!?]+$",
    "^[A-Z][^a-z]+$",
    "^(?i:title):",
    r"^\d+[.)]\s",
    r"^[IVXLC]+\.\s",
)
_WIDE_GAP = r"\n{3,}"
_PER_FILE = "data.story_per=file if each file is one story"


class TextLayout(NamedTuple):
    per: str
    """`file`, `paragraph`, `line`, or `part` if only separators end a story."""
    lines_are_sentences: bool = False
    tabs_end_sentences: bool = False


@dataclass(frozen=True)
class TextSample:
    """The start of a text file."""

    lines: Sequence[Line | None]
    """With None for each separator or end-of-text token."""
    name: str
    reading: Reading
    markdown: bool
    may_be_one_story: bool
    """Whether it is one of several files, and is short enough."""
    has_tokens: bool

    def layout(self) -> TextLayout:
        per, separator = self.reading.settings.story_per, self.reading.settings.separator
        if not self._blocks:
            return TextLayout("line")
        if separator is not None and per != "file" and None not in self.lines:
            raise StoryrayError(
                f"{self.name}: no line matches data.separator={separator!r}. The pattern must "
                "match a whole line, unless it begins with ^. If some files hold only one story, "
                "add data.story_per=file as well."
            )
        if per in (None, "line") and self._tabs_end_sentences():
            return TextLayout("line", tabs_end_sentences=True)
        if per == "line":
            return TextLayout("line")
        unwrapped = not (self._is_wrapped or self.markdown)
        if per == "paragraph":
            return TextLayout("paragraph", unwrapped and self._several < 0.1)
        if separator is not None or len(self._parts) > 1:
            if separator is None and not self.has_tokens:
                self._require_marks_between_stories()
            unbroken = not any("" in part for part in self._parts)
            return TextLayout("part", unwrapped and unbroken and self._several < 0.1)
        self._require_no_titles()
        self._require_clear_groups()
        return TextLayout(self._guess, unwrapped and self._guess == "paragraph")

    @cached_property
    def _parts(self) -> Blocks:
        """The lines between one separator and the next."""
        return [texts for _, texts in runs(self.lines, keep_blank=True, checked=False)]

    @cached_property
    def _blocks(self) -> Blocks:
        """The first runs of lines that are not blank."""
        first = (line and (line[0], clean(line[1], line[0])) for line in self.lines[:SAMPLE_LINES])
        return [texts for _, texts in runs(first, checked=False)]

    @cached_property
    def _several(self) -> float:
        """The share of lines that have more than one sentence."""
        return fmean(self._has_several_sentences(text) for block in self._blocks for text in block)

    @cached_property
    def _is_wrapped(self) -> bool:
        return self._several > 0 and breaks_inside_sentences(self._blocks, prose.is_finished)

    @property
    def _guess(self) -> str:
        return "line" if self._several >= 0.5 and not self._is_wrapped else "paragraph"

    def _has_several_sentences(self, text: str) -> bool:
        return sum(map(len, prose.paragraphs_of(text, self.name, self.reading))) > 1

    def _tabs_end_sentences(self) -> bool:
        texts = [line[1] for line in self.lines[:SAMPLE_LINES] if line and line[1]]
        if fmean("\t" in text for text in texts) <= 0.8:
            return False
        fields = (field for text in texts for field in text.split("\t") if field.strip())
        if fmean(map(self._has_several_sentences, fields)) >= 0.25:
            raise StoryrayError(
                f"{self.name}, line 1: this looks like a table with no header. Add a line of "
                "column names, such as context and ending, with a tab between them."
            )
        return True

    def _require_marks_between_stories(self) -> None:
        """Asks if the lines of marks may only divide pages, scenes or batches of stories."""
        between = _separator(r"^[\W_]+$", "if those lines are between stories")
        first, *others = map(_has_title, self._parts)
        if (self.may_be_one_story or self.markdown) and first and not any(others):
            self._ask("it has one title, and lines of marks divide it", _PER_FILE, between)
        if len(self._parts) < 4 and any(part.count("") > _MANY_PARAGRAPHS for part in self._parts):
            doubt = "a few lines of marks divide its many paragraphs"
            self._ask(doubt, *self._per_line_or_paragraph(), between, _PER_FILE)

    def _require_no_titles(self) -> None:
        """Asks if a title stands above more than one paragraph, or apart from its story."""
        blocks, each = self._blocks, self._per_line_or_paragraph()
        titles = [block[0] for block in blocks if _has_title(block)]
        if len(titles) == len(blocks) or not any(map(_has_title, blocks[:3])):
            return
        if len(titles) > 1 and not self.may_be_one_story:
            opens = _separator(_title_pattern(self._parts[0]), "if each opens a story")
            self._ask(f"{titles[0]!r} and {titles[1]!r} look like titles", opens, _PER_FILE, *each)
        if len(blocks) < _MANY_PARAGRAPHS:
            self._ask(f"{titles[0]!r} looks like a title", _PER_FILE, *each)

    def _require_clear_groups(self) -> None:
        """Asks unless each line, or each paragraph, is surely a story."""
        blocks, each = self._blocks, self._per_line_or_paragraph()
        lengths = list(map(len, blocks))
        if self._guess == "line":
            is_collection = lengths[0] >= _MIN_COLLECTION and self._several > 0.95
        else:
            is_collection = len(blocks) >= _MIN_COLLECTION and min(lengths) > 1
            is_collection &= not self._is_wrapped
        is_one = len(blocks) == 1 and (self._is_wrapped or not self._several or lengths == [1])
        if self.may_be_one_story and not (is_one or is_collection):
            self._ask("it could be one story or several", _PER_FILE, *each)
        gaps = [len(list(run)) for filled, run in groupby(self._parts[0], bool) if not filled]
        is_prose = self._guess == "line" or self._is_wrapped
        if is_prose and 1 < sum(gap > 1 for gap in gaps) <= gaps.count(1):
            wide = _separator(_WIDE_GAP, "if those gaps are between stories")
            self._ask("some of its paragraphs have wider gaps between them", wide, *each)
        # Stray blank lines would give groups of all sizes.
        grouped = len(blocks) > 2 and fmean(1 < n <= _MAX_GROUP_LINES for n in lengths) > 0.8
        if self._guess == "line" and grouped:
            doubt = "blank lines group its lines, so a story could be a line or a group"
            self._ask(doubt, *each)

    def _per_line_or_paragraph(self) -> list[str]:
        answers = []
        if len(self._blocks) > 1 or self._guess == "paragraph":
            answers.append("data.story_per=paragraph if blank lines are between stories")
        if self._guess == "line" and any(len(block) > 1 for block in self._blocks):
            answers.append("data.story_per=line if each line is a story")
        return answers

    def _ask(self, doubt: str, *answers: str) -> NoReturn:
        raise StoryrayError(f"{self.name}: {doubt}. Set {', or '.join(answers)}.")


def _separator(pattern: str, when: str) -> str:
    return f"data.separator='{pattern}' {when}"


def matcher(pattern: str) -> Callable[[str], object]:
    """Returns a test for lines that are `pattern` itself, or match it as a regular expression."""
    try:
        compiled = re.compile(pattern)
    except re.error:  # as `***` is
        compiled = re.compile(re.escape(pattern))
    match = compiled.match if pattern.startswith("^") else compiled.fullmatch
    return lambda line: line == pattern or match(line)


def _has_title(lines: Sequence[str]) -> bool:
    first, following, *_ = *lines, ""
    return prose.is_title(first, following) and not prose.is_closing_formula(first)


def _title_pattern(lines: Sequence[str]) -> str:
    """Suggests a separator that matches the titles among `lines`, and none of the stories' text."""
    blocks = [list(block) for filled, block in groupby(lines, bool) if filled]
    titles = {block[0] for block in blocks if _has_title(block)}
    others = {line for line in lines if line and not prose.is_closing_formula(line)} - titles
    short = f"^[^.!?]{{1,{max(map(len, titles), default=60)}}}$"
    for pattern in (*_TITLE_PATTERNS, short):
        if all(map(matches := matcher(pattern), titles)) and not any(map(matches, others)):
            return pattern
    return _WIDE_GAP if "\n\n\n" in "\n".join(lines) else "PATTERN"
