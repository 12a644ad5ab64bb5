"""Finds the stories in plain text and Markdown, and asks where a file is ambiguous."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby, islice
from statistics import fmean
from typing import NamedTuple, TextIO

from storyray.data import prose
from storyray.data.files import File
from storyray.data.incomplete import Incomplete, leave_out
from storyray.data.lines import SAMPLE_LINES, Blocks, Line, breaks_inside_sentences, runs
from storyray.data.prose import END_OF_TEXT, SENTENCE_END, is_finished, is_title
from storyray.data.rules import Reading
from storyray.data.story import (
    MAX_ROW_CHARACTERS,
    MAX_STORY_CHARACTERS,
    Story,
    bounded_lines,
    clean,
    require_short_story,
)
from storyray.errors import StoryrayError

MARKDOWN = (".md", ".markdown")

_MAX_GROUP_LINES = 8
_MIN_COLLECTION = 20  # so many lines or blocks, each like a whole story, are not one story
_MAX_SHORT_SHARE = 0.005
_FRONT_MATTER = re.compile(r"---[ \t]*\n\w+:.*\n(?:[\w-]+:.*\n|[ \t-].*\n|\n)*?---[ \t]*$", re.M)
_TAG = re.compile(r"<(?!/?p>|br|newline)[/|]?\w+[/|]?>|\[SEP\]", re.IGNORECASE)
_TITLE_PATTERNS = (r"^#\s", r"^##\s", "^#", "^[A-Z][^a-z.!?]+$", "^[A-Z][^a-z]+$", "^(?i:title):")
_WIDE_GAP = r"\n{3,}"


class _Layout(NamedTuple):
    per: str
    """`line`, `paragraph`, or `part` if only separators end a story."""
    lines_are_sentences: bool = False
    tabs_end_sentences: bool = False


class TextFile:
    """A file of stories. With `among_others`, the whole of it may well be one story."""

    def __init__(
        self, text: TextIO, file: File, reading: Reading, topic: str, among_others: bool
    ) -> None:
        self._file, self._name, self._reading, self._topic = text, file.name, reading, topic
        self._markdown, self._among_others = file.suffix in MARKDOWN, among_others
        self._head = text.read(MAX_STORY_CHARACTERS + 1)
        front = _FRONT_MATTER.match(self._head) if self._markdown else None
        self._start = front.end() if front else 0

    def stories(self) -> Iterator[Story | Incomplete]:
        settings = self._reading.settings
        if settings.story_per == "file" and settings.separator is None:
            if len(self._head) > MAX_STORY_CHARACTERS:
                limit = f"the limit of {MAX_STORY_CHARACTERS:,} characters"
                return iter([Incomplete(f"{self._name}: the story runs on beyond {limit}")])
            return iter([self._story(self._name, [self._head[self._start :]], _Layout("file"))])
        separates = self._separator()
        layout = self._layout(separates)
        stories = (self._story(*part, layout) for part in self._parts(separates, layout.per))
        if layout.per == "part":  # a title between two rules is no story
            return (story for story in stories if story.sentences)
        if settings.story_per or self._reading.ending is None:
            return stories
        checked = (
            story
            if len(story.sentences) > 1
            else Incomplete(f"{story.origin}: only one sentence, {''.join(story.sentences)[:60]!r}")
            for story in stories
        )
        cure = (
            f"If each {layout.per} is a story, set data.story_per={layout.per} to leave such "
            "stories out. If not, set data.story_per=file or data.separator=PATTERN for the lines "
            "between stories."
        )
        return leave_out(checked, "stories that have no ending", cure, _MAX_SHORT_SHARE)

    def _story(self, origin: str, lines: Sequence[str], layout: _Layout) -> Story:
        may_have_title = layout.per in ("file", "part") or len(lines) > 1
        titles = self._reading.settings.titles if may_have_title else ""
        if layout.lines_are_sentences and len(lines) > 1:
            return Story(self._sentences(origin, lines), origin, topic=self._topic)
        if layout.tabs_end_sentences:
            text = "\n".join(lines).replace("\t", SENTENCE_END)
        else:
            text = prose.without_markdown("\n".join(lines)) if self._markdown else "\n".join(lines)
        *earlier, last = prose.paragraphs_of(text, origin, self._reading, titles) or [[]]
        sentences = tuple(chain(*earlier, last))
        return Story(sentences, origin, topic=self._topic, last_paragraph=len(last))

    def _sentences(self, origin: str, lines: Sequence[str]) -> tuple[str, ...]:
        """Reads a story with a sentence on each line. Only capitals tell a title from those."""
        texts, titles = [clean(line, origin) for line in lines], self._reading.settings.titles
        has_title = not is_finished(texts[0]) and prose.is_capitalised(texts[0])
        if titles == "drop" or (titles == "auto" and has_title):
            del texts[0]
        if "<" in "".join(texts):
            paragraphs = prose.paragraphs_of(SENTENCE_END.join(texts), origin, self._reading)
            return tuple(chain(*paragraphs))
        return tuple(filter(None, texts[:-1] if prose.is_closing_formula(texts[-1]) else texts))

    def _separator(self) -> Callable[[str], object]:
        """Returns a test of whether a line, or the line breaks of a gap, lie between stories."""
        if (pattern := self._reading.settings.separator) is not None:
            return _matcher(pattern)
        if len(list(filter(str.strip, END_OF_TEXT.split(self._head)))) > 1:
            return lambda line: False  # so a rule only divides a story's scenes
        return lambda line: (
            not line[:1].isalnum()
            and (prose.is_only_marks(line) or _TAG.fullmatch(line))
            and not (self._markdown and prose.HEADING.fullmatch(line))
        )

    def _lines(self, separates: Callable[[str], object]) -> Iterator[Line | None]:
        """Yields each line, and None wherever a story certainly ends."""
        by_gaps = "\\n" in (self._reading.settings.separator or "")
        self._file.seek(0)
        self._file.read(self._start)
        first, gap = 1 + self._head.count("\n", 0, self._start), "\n"
        for number, line in enumerate(bounded_lines(self._file), first):
            origin = f"{self._name}, line {number}"
            if len(line) > MAX_ROW_CHARACTERS:
                require_short_story(len(line), origin)
            if not (line := line.strip().lstrip("\ufeff")):
                gap = gap[-9:] + "\n"
                yield None if separates(gap if by_gaps else "") else (origin, "")
                continue
            gap = "\n"
            if "<" not in line and "[" not in line:
                yield None if separates(line) else (origin, line)
                continue
            for index, text in enumerate(map(str.strip, END_OF_TEXT.split(line))):
                if index:
                    yield None
                if text:
                    yield None if separates(text) else (origin, text)

    def _parts(
        self, separates: Callable[[str], object], per: str
    ) -> Iterator[tuple[str, list[str]]]:
        lines = self._lines(separates)
        if per == "line":
            return ((line[0], [line[1]]) for line in lines if line and line[1])
        return runs(lines, keep_blank=per == "part")

    def _layout(self, separates: Callable[[str], object]) -> _Layout:
        settings = self._reading.settings
        head = list(islice(self._lines(separates), self._head.count("\n") + SAMPLE_LINES))
        parts = [texts for _, texts in runs(head, keep_blank=True, checked=False)]
        sample = [line and (line[0], clean(line[1], line[0])) for line in head[:SAMPLE_LINES]]
        blocks = [texts for _, texts in runs(sample, checked=False)]
        if not blocks:
            return _Layout("line")
        if settings.separator is not None and None not in head:
            raise StoryrayError(
                f"{self._name}: no line matches data.separator={settings.separator!r}. The pattern "
                "must match a whole line, unless it begins with ^."
            )
        filled = [line[1] for line in head[:SAMPLE_LINES] if line and line[1]]
        if settings.story_per in (None, "line") and fmean("\t" in text for text in filled) > 0.8:
            return self._tabbed(filled)
        if settings.story_per == "line":
            return _Layout("line")
        several = fmean(self._has_several_sentences(text) for block in blocks for text in block)
        wrapped = bool(several) and breaks_inside_sentences(blocks, is_finished)
        plain = not (wrapped or self._markdown)
        if settings.story_per == "paragraph":
            return _Layout("paragraph", plain and several < 0.1)
        if settings.separator is not None or len(parts) > 1:
            self._require_separated(parts)
            unbroken = not any("" in part for part in parts)
            return _Layout("part", plain and unbroken and several < 0.1)
        per = "line" if not wrapped and several >= 0.5 else "paragraph"
        self._require_clear(parts[0], blocks, per, several, wrapped)
        return _Layout(per, plain and per == "paragraph")

    def _has_several_sentences(self, text: str) -> bool:
        return sum(map(len, prose.paragraphs_of(text, self._name, self._reading))) > 1

    def _tabbed(self, lines: Sequence[str]) -> _Layout:
        fields = (field for line in lines for field in line.split("\t") if field.strip())
        if fmean(map(self._has_several_sentences, fields)) >= 0.25:
            raise StoryrayError(
                f"{self._name}, line 1: this looks like a table with no header. Add a line of "
                "column names, such as context and ending, with a tab between them."
            )
        return _Layout("line", tabs_end_sentences=True)

    def _require_separated(self, parts: Blocks) -> None:
        """Asks if the marks between `parts` may only divide the pages or scenes of one story."""
        if self._reading.settings.separator is not None or END_OF_TEXT.search(self._head):
            return
        first, *others = map(_has_title, parts)
        if (self._among_others or self._markdown) and first and not any(others):
            self._ask(
                "it has one title, and lines of marks divide it",
                file="if it is one story",
                separator=(r"^[\W_]+$", "if those lines are between stories"),
            )

    def _require_clear(
        self, lines: Sequence[str], blocks: Blocks, per: str, several: float, wrapped: bool
    ) -> None:
        """Asks unless each line, or each paragraph, is surely a story."""
        each = {per: f"if each {per} is a story"}
        one_line_each = all(len(block) == 1 for block in blocks)
        if one_line_each:
            each = {"paragraph": "if each paragraph is a story"}
        elif per == "line" and len(blocks) > 1:
            each["paragraph"] = "if each group of lines is"
        whole = {"file": "if each file is one story"}
        titles = [block[0] for block in blocks if _has_title(block)]
        all_titled = all(len(block) > 1 and _has_title(block) for block in blocks)
        if len(blocks) > 1 and not all_titled and any(map(_has_title, blocks[:3])):
            if len(titles) > 1 and not self._among_others and len(titles) < len(blocks):
                pattern = _title_pattern(lines)
                self._ask(
                    f"{titles[0]!r} and {titles[1]!r} look like titles",
                    separator=(pattern, "if each opens a story"),
                    **whole,
                    **each,
                )
            if len(titles) == 1 and len(blocks) < _MIN_COLLECTION * 5 and per != "paragraph":
                self._ask(f"{titles[0]!r} looks like its title", **whole, **each)
        one_story = len(blocks) == 1 and (wrapped or not several or len(blocks[0]) == 1)
        many = len(blocks[0] if per == "line" else blocks) >= _MIN_COLLECTION
        collection = many and (
            several > 0.95 if per == "line" else not wrapped and min(map(len, blocks)) > 1
        )
        is_short = len(self._head) <= MAX_STORY_CHARACTERS
        if self._among_others and is_short and not (one_story or collection):
            self._ask("it could be one story or several", **whole, **each)
        gaps = [len(list(run)) for filled, run in groupby(lines, bool) if not filled]
        if several >= 0.5 and 1 < sum(gap > 1 for gap in gaps) <= gaps.count(1):
            self._ask(
                "some of its paragraphs have wider gaps between them",
                separator=(_WIDE_GAP, "if those gaps are between stories"),
                **each,
            )
        if per == "line" and _falls_into_groups(blocks):
            self._ask(
                "its lines have several sentences, and blank lines group them, so a story could "
                "be a line or a group",
                **each,
            )

    def _ask(self, doubt: str, **answers: str | tuple[str, str]) -> None:
        """Refuses the file. Each answer is a value of `data.story_per`, or else the separator."""
        settings = (
            f"data.story_per={key} {when}"
            if isinstance(when, str)
            else f"data.separator='{when[0]}' {when[1]}"
            for key, when in answers.items()
        )
        raise StoryrayError(f"{self._name}: {doubt}. Set {', or '.join(settings)}.")


def _matcher(pattern: str) -> Callable[[str], object]:
    """Returns a test for lines that are `pattern` itself, or match it as a regular expression."""
    try:
        compiled = re.compile(pattern)
    except re.error:  # as `***` is
        compiled = re.compile(re.escape(pattern))
    match = compiled.match if pattern.startswith("^") else compiled.fullmatch
    return lambda line: line == pattern or match(line)


def _has_title(lines: Sequence[str]) -> bool:
    first, following, *_ = *lines, ""
    return is_title(first, following) and not prose.is_closing_formula(first)


def _title_pattern(lines: Sequence[str]) -> str:
    """Suggests a separator that matches the titles among `lines`, and none of the stories' text."""
    blocks = [list(block) for filled, block in groupby(lines, bool) if filled]
    titles = {block[0] for block in blocks if _has_title(block)}
    others = {line for line in lines if line and not prose.is_closing_formula(line)} - titles
    short = f"^[^.!?]{{1,{max(map(len, titles), default=60)}}}$"
    for pattern in (*_TITLE_PATTERNS, short):
        if all(map(matches := _matcher(pattern), titles)) and not any(map(matches, others)):
            return pattern
    return _WIDE_GAP if "\n\n\n" in "\n".join(lines) else short


def _falls_into_groups(blocks: Blocks) -> bool:
    """Whether nearly all blocks are a few lines long. Stray blank lines would give all sizes."""
    return len(blocks) > 2 and fmean(1 < len(block) <= _MAX_GROUP_LINES for block in blocks) > 0.8
