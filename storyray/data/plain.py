"""Reads the stories in plain text and Markdown."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import TextIO

from storyray.data import prose
from storyray.data.files import File
from storyray.data.incomplete import Incomplete, leave_out
from storyray.data.layouts import plain_name
from storyray.data.lines import SAMPLE_LINES, Line, runs
from storyray.data.prose import END_OF_TEXT, SENTENCE_END, is_finished
from storyray.data.rules import Reading
from storyray.data.story import (
    MAX_ROW_CHARACTERS,
    MAX_STORY_CHARACTERS,
    Story,
    are_clean,
    bounded_lines,
    clean,
    require_short_story,
)
from storyray.data.text_layout import TextLayout, TextSample, matcher

MARKDOWN = (".md", ".markdown")

_MAX_SHORT_SHARE = 0.005
_FRONT_MATTER = re.compile(r"---[ \t]*\n\w+:.*\n(?:[\w-]+:.*\n|[ \t-].*\n|\n)*?---[ \t]*$", re.M)
_QUOTED_CELL = re.compile('"((?:[^"]|"")*+)"')
_UNDERLINED = re.compile(r"\s*\w.{0,80}\n={3,}\s")
_TAG = re.compile(r"<(?!/?p>|br|newline|nl|eol)[/|]?\w+[/|]?>|\[SEP\]", re.IGNORECASE)


class TextFile:
    """A file of stories. With `among_others`, the whole of it may well be one story."""

    def __init__(
        self, text: TextIO, file: File, reading: Reading, topic: str, among_others: bool
    ) -> None:
        self._file, self._name, self._reading, self._topic = text, file.name, reading, topic
        self._stem = file.stem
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
            return iter([self._story(self._name, [self._head[self._start :]], TextLayout("file"))])
        separates = self._separator()
        head = list(islice(self._lines(separates), self._head.count("\n") + SAMPLE_LINES))
        layout = TextSample(
            head,
            self._name,
            self._reading,
            self._markdown,
            may_be_one_story=self._among_others and len(self._head) <= MAX_STORY_CHARACTERS,
            has_tokens=END_OF_TEXT.search(self._head) is not None,
        ).layout()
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

    def _story(self, origin: str, lines: Sequence[str], layout: TextLayout) -> Story:
        if layout.lines_are_sentences and len(lines) > 1:
            return Story(self._sentences(origin, lines), origin, topic=self._topic)
        if layout.tabs_end_sentences:
            text = SENTENCE_END.join(_fields(lines[0]))
        else:
            text = prose.without_markdown("\n".join(lines)) if self._markdown else "\n".join(lines)
        may_have_title = layout.per in ("file", "part") or len(lines) > 1
        titles = self._reading.settings.titles if may_have_title else ""
        if titles == "auto" and layout.per == "file" and self._has_marked_title(lines[0], text):
            titles = "drop"
        *earlier, last = prose.paragraphs_of(text, origin, self._reading, titles) or [[]]
        sentences = tuple(chain(*earlier, last))
        return Story(sentences, origin, topic=self._topic, last_paragraph=len(last))

    def _has_marked_title(self, saved: str, text: str) -> bool:
        """Whether the first line is underlined, or stands apart and is also the file's name."""
        first, second, *_ = *text.strip().split("\n", 2), "-"
        name = re.sub(r"^\d+", "", plain_name(self._stem))
        is_name = bool(name) and name == plain_name(first) and not second.strip()
        return is_name or _UNDERLINED.match(saved) is not None

    def _sentences(self, origin: str, lines: Sequence[str]) -> tuple[str, ...]:
        """Reads a story with a sentence on each line. Only capitals tell a title from those."""
        texts = list(lines) if are_clean(lines) else [clean(line, origin) for line in lines]
        titles, stop = self._reading.settings.titles, texts[0].endswith(".")
        has_title = not (stop or is_finished(texts[0])) and prose.is_capitalised(texts[0])
        if titles == "drop" or (titles == "auto" and has_title):
            del texts[0]
        if "<" in "".join(texts):
            paragraphs = prose.paragraphs_of(SENTENCE_END.join(texts), origin, self._reading)
            return tuple(chain(*paragraphs))
        return tuple(filter(None, texts[:-1] if prose.is_closing_formula(texts[-1]) else texts))

    def _separator(self) -> Callable[[str], object]:
        """Returns a test of whether a line, or the line breaks of a gap, lie between stories."""
        if (pattern := self._reading.settings.separator) is not None:
            return matcher(pattern)
        if len(list(filter(str.strip, END_OF_TEXT.split(self._head)))) > 1:
            return lambda line: False  # so a rule only divides a story's scenes
        return lambda line: (
            (prose.is_only_marks(line) or _TAG.fullmatch(line))
            and not (self._markdown and prose.HEADING.fullmatch(line))
        )

    def _lines(self, separates: Callable[[str], object]) -> Iterator[Line | None]:
        """Yields each line, and None wherever a story certainly ends."""
        pattern = self._reading.settings.separator or ""
        self._file.seek(0)
        self._file.read(self._start)
        first, gap = 1 + self._head.count("\n", 0, self._start), "\n"
        for number, line in enumerate(bounded_lines(self._file), first):
            origin = f"{self._name}, line {number}"
            if len(line) > MAX_ROW_CHARACTERS:
                require_short_story(len(line), origin)
            if not (line := line.strip().lstrip("\ufeff")):
                gap = gap[-9:] + "\n"
                is_between = pattern and separates(gap if "\\n" in pattern else "")
                yield None if is_between else (origin, "")
                continue
            gap = "\n"
            if "<" not in line and "[" not in line:
                may_separate = pattern or not line[0].isalnum()
                yield None if may_separate and separates(line) else (origin, line)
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


def _fields(line: str) -> list[str]:
    """Splits a line at its tabs, without the quotes that a spreadsheet puts around a cell."""
    fields = line.split("\t")
    quoted = [_QUOTED_CELL.fullmatch(field) for field in fields]
    if not (all(quoted) or any(cell and '""' in cell[1] for cell in quoted)):
        return fields
    pairs = zip(fields, quoted, strict=True)
    return [cell[1].replace('""', '"') if cell else field for field, cell in pairs]
