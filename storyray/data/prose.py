"""Turns the text of one story into paragraphs of sentences, without its title, marks or credits."""

import re
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from storyray.data.rules import Reading
from storyray.data.sentences import is_terminated
from storyray.data.story import clean, require_short_story

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

Paragraphs = list[list[str]]

SENTENCE_END = "</s>"
END_OF_TEXT = re.compile(
    r"<\|?(?:(?:end|start|begin)_?of_?text|eot_id|eo[st]|bos)\|?>|\[(?:eo[st]|bos)\]", re.IGNORECASE
)
HEADING = re.compile(r"#{1,6}(?: (.{0,200}))?")

_MARKUP = re.compile("[\r\f\u2028\u2029<\\[\\\\]")
_NEW_LINE = re.compile(r"\r\n?|\u2028|(?:\\r)?\\n")
_NEW_PARAGRAPH = re.compile("[\f\u2029]|(?i:</?p>|<(?:newline|nl|eol|sep|br ?/?)>)")
_MARKS = re.compile(r"""(?!(?:\.\.\.|\. \. \.|…)$)(?:[^\w"'“”‘’«»!?]|_)+""")
_PAGE_MARK = re.compile(
    rf"{_MARKS.pattern}|\W*+(?i:(?:page|chapter|part) )?\d{{1,4}}(?: of \d+)?\W*"
)
_CLOSING_FORMULA = re.compile(
    r"(?!<)[\W_]*(?:(?:the )?end|end of (?:the )?story|fin|finis|ende|to be continued)[\W_]*",
    re.IGNORECASE,
)
_CREDIT = re.compile(
    r"\W*(?:(?i:licen[cs]e|text|story|authors?|writers?|illustrat\w+|translat\w+|editors?|language"
    r"|publisher|source|credits?|level) ?: .*[^.!?\"”’]"
    r"|(?i:(?:written|story|text|retold|adapted|illustrat\w+|translat\w+|published)(?: and \w+)?"
    r" by):? [A-Z][^!?]{0,60}(?<![a-z]\.)|[Bb]y:?(?: [A-Z][\w'’.-]*){1,4}(?<=\w)"
    r"|(?i:©|copyright\W+(?:c\W+)?\d|all rights reserved).*)"
)
_LABELLED = re.compile(r"\W*[\w ]{1,30}: ")
_TITLE_LABEL = re.compile("title ?: ", re.IGNORECASE)
_MAX_TITLE_WORDS = 15


def paragraphs_of(text: str, origin: str, reading: Reading, titles: str = "") -> Paragraphs:
    """Returns the sentences of each paragraph. `titles` is `data.titles`, if it may have one."""
    if reading.first_version:
        return [reading.split_text(clean(text, origin))]
    if titles or "\n" in text or _MARKUP.search(text):
        require_short_story(len(text), origin)
        if _MARKUP.search(text):
            text = _NEW_LINE.sub("\n", END_OF_TEXT.sub(" ", text)).replace("<s>", " ")
            text = _NEW_PARAGRAPH.sub("\n\n", text)
        lines = _story_lines([line and clean(line, origin) for line in text.split("\n")], titles)
        if SENTENCE_END in " ".join(lines).removesuffix(SENTENCE_END):
            pieces = (text.split(SENTENCE_END) for text in _join_lines(lines))
            paragraphs = [list(filter(None, map(str.strip, each))) for each in pieces]
        else:
            texts = (text.removesuffix(SENTENCE_END).rstrip() for text in _join_lines(lines))
            paragraphs = list(map(reading.split_text, texts))
    else:
        paragraphs = [reading.split_text(clean(text, origin))]
    paragraphs = list(filter(None, paragraphs))
    if paragraphs and is_closing_formula(paragraphs[-1][-1]):
        paragraphs[-1].pop()
    return paragraphs if paragraphs and paragraphs[-1] else paragraphs[:-1]


def is_closing_formula(text: str) -> bool:
    return len(text) < 40 and _CLOSING_FORMULA.fullmatch(text) is not None


def is_only_marks(line: str) -> bool:
    """Whether a line is a rule or an ornament. An ellipsis or a lone `?` can be part of a story."""
    return _MARKS.fullmatch(line) is not None


def is_finished(line: str) -> bool:
    """Whether a line ends as a sentence does."""
    return is_terminated(line.removesuffix(" ''")[-20:]) or line.endswith(SENTENCE_END)


def is_title(line: str, following: str) -> bool:
    """Whether a first line looks like a title. `following` is the next line, which may be blank."""
    if HEADING.fullmatch(line) or _TITLE_LABEL.match(line):
        return True
    words, following = line.split(), "" if _CREDIT.fullmatch(following) else following
    if len(words) > _MAX_TITLE_WORDS or line.endswith((",", ";")) or following[:1].islower():
        return False
    if is_finished(line):
        is_name = line.isupper() or (is_capitalised(line) and line[-1] != ".")
        return not following and len(words) > 1 and is_name and line[0].isalnum()
    # A wrapped line is about as long as the next, and a line of verse is followed by its like.
    share = 1 if is_finished(following) else 0.6 * (len(following) > 60)
    is_short = len(line) < share * len(following)
    return not following or is_capitalised(line) or is_short


def is_capitalised(line: str) -> bool:
    """Whether the first word, the last and all long ones begin with a capital."""
    words = line.split()
    main = (*words[:1], *words[-1:], *(word for word in words if len(word) > 4))
    return line[:1].isupper() and not any(word[0].islower() for word in main)


def without_markdown(text: str) -> str:
    """Returns the words of Markdown, with blank lines between blocks and `#` before a heading."""
    parts = []
    for block in _markdown_parser().parse(text):
        if block.type == "heading_open":
            parts.append("# ")
        elif block.type == "inline":
            for token in block.children or ():
                if token.type in ("text", "code_inline"):
                    parts.append(token.content)
                elif token.type.endswith("break") or token.content.startswith("<br"):
                    parts.append("\n")
            parts.append("\n\n")
    return "".join(parts)


@cache
def _markdown_parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    # In a story, an indented paragraph is no code, and the text above a rule is no heading.
    return MarkdownIt().disable(["code", "fence", "html_block", "lheading"])


def _story_lines(lines: Sequence[str], titles: str) -> list[str]:
    """Blanks the title, headings, page marks and credits."""
    kept = [line if line and not _PAGE_MARK.fullmatch(line) else "" for line in lines]
    filled, title = [index for index, line in enumerate(kept) if line], ""
    if filled and titles:
        first, following, *_ = *kept[filled[0] :], ""
        text = first.lstrip("# ") if HEADING.fullmatch(first) else first
        if titles == "keep" and text != first:
            kept[filled[0]] = text
        elif (titles == "drop" and len(filled) > 1) or (
            titles == "auto" and is_title(first, following)
        ):
            title, kept[filled[0]] = text.casefold(), ""
    kept = ["" if line[:1] == "#" and HEADING.fullmatch(line) else line for line in kept]
    for index in filled:  # a book may repeat its title on the first page
        if kept[index] and kept[index].casefold() != title and not _CREDIT.fullmatch(kept[index]):
            break
        kept[index] = ""
    end = len(kept)
    for index in reversed(filled):  # whatever is labelled belongs to the credits above it
        if _CREDIT.fullmatch(kept[index]):
            end = index
        elif kept[index] and not _LABELLED.match(kept[index]):
            break
    return kept[:end]


def _join_lines(lines: Sequence[str]) -> list[str]:
    """Returns the text of each paragraph: each run of lines or, with no blank lines, each line."""
    blocks = [block.strip() for block in "\n".join(lines).split("\n\n") if block.strip()]
    first, _, rest = blocks[0].partition("\n") if blocks else ("", "", "")
    has_title = bool(rest) and is_title(first, rest.partition("\n")[0])
    blocks[:1] = [rest] if has_title else blocks[:1]
    if len(blocks) == 1:
        each = blocks[0].split("\n")
        blocks = each if 2 * sum(map(is_finished, each[:-1])) >= len(each) else blocks
    paragraphs: list[str] = []
    for block in blocks:
        text = block.replace("\n", " ")
        if paragraphs and not text[0].isupper() and _continues(text, paragraphs[-1], blocks[0]):
            text = f"{paragraphs.pop()} {text}"
        paragraphs.append(text)
    return [first, *paragraphs] if has_title else paragraphs


def _continues(text: str, before: str, opening: str) -> bool:
    """Whether a page or a line ended in the middle of a sentence, or before its last marks."""
    is_lower = text[0].islower() and not opening[0].islower()
    is_open = is_lower and not (is_finished(before) or is_capitalised(before))
    return is_open or not any(map(str.isalnum, text))
