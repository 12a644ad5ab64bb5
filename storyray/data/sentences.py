"""Splits running text into sentences."""

import re
from collections.abc import Callable, Sequence

from storyray.data.story import MAX_SENTENCE_CHARACTERS, Story, clean

SentenceSplitter = Callable[[str], list[str]]
Context = str | Sequence[str]

_TITLES = "mr|mrs|ms|dr|prof|sgt|capt|lt|gen|rev|fr|mt|vs|e\\.g|i\\.e"
# These can also close a sentence, which a capital letter after them shows.
_ABBREVIATIONS = "jr|sr|etc|inc|co|ltd|ave|blvd|lbs|oz|ft|approx|jan|feb|aug|sept|oct|nov|dec"
_OPENERS = "a|an|the|i|he|she|it|we|you|they|his|her|my|our|their|then|but|when|after|now|so|there"

_STOPS, _WIDE_STOPS, _CLOSERS = ".!?…؟।۔։።", "。！？", "\"'”’“«»)\\]」』）"

_BREAK = re.compile(
    f"(?<![{_STOPS}])[{_STOPS}]++(?: »|[{_CLOSERS}]*) |[{_WIDE_STOPS}]+[」』”’）]* ?"
)
# Double quotes are counted. A single one is also an apostrophe, so it must close after punctuation.
_QUOTATION = re.compile(
    r"«[^«»]*+»|»(?=\w)[^«»]*+«|„[^„“”]*+[“”]|「[^「」]*+」|『[^『』]*+』"
    r"|(?<!\S)['‘](?:[^'‘’]|(?<=\w)['’](?=\w))*+(?<=[.,!?…])['’]"
)
_INCH_MARK = re.compile(r'(?<=[\d¼-¾⅐-⅞])["”]|(?<=\d[.,])["”](?!\w)')
# A mark after a number closes an open quotation, unless a later mark plainly does.
_QUOTED_OR_INCHES = re.compile(
    rf'{_INCH_MARK.pattern}|["“](?:[^"“”]|{_INCH_MARK.pattern})*+(?<=\S)(?P<end>["”])(?!\w)'
    r'|(?P<plain>["“][^"“”]*+["”])'
)
_TITLE = re.compile(rf"(?<![\w'’])(?:{_TITLES})\.$", re.IGNORECASE)
_ABBREVIATION = re.compile(rf"\b(?:{_ABBREVIATIONS}|[ap]\.m)\.$", re.IGNORECASE)
_INITIAL = re.compile(r"(?<![\w'’-])(?:[A-HJ-Z]|(?:[A-Za-z]\.)+[A-Za-z])\.$")
_SAINT_OR_STREET = re.compile(r"(?<![\w'’])st\.$", re.IGNORECASE)
_OPENER = re.compile(rf"[\"'“‘]?(?:{_OPENERS})\b(?!\.)", re.IGNORECASE)
_SPEECH_TAG = re.compile(r"(?:\w+ ){1,2}(?:said|asked|yelled|shouted|cried|replied|exclaimed)\.")
_EXCLAIMED = re.compile("[!?] ?[\"'”’“«»]$")
_TERMINATED = re.compile(f"[{_STOPS}{_WIDE_STOPS}](?:[{_CLOSERS}]*| »)$")


def split_text(text: str, inch_marks: bool = True) -> list[str]:
    """Returns the sentences of `text`, which must have single spaces. A quotation stays whole.

    With `inch_marks`, the mark in `a 32" TV` opens no quotation.
    """
    sentences, start = [], 0
    quotes = _without_inch_marks(text) if inch_marks else text
    quotes_pair_up = quotes.count('"') % 2 == 0 and quotes.count("“") == quotes.count("”")
    inside = {n for match in _QUOTATION.finditer(text) for n in range(*match.span())[1:]}
    for mark in _BREAK.finditer(text):
        if mark.start() - start > 10 * MAX_SENTENCE_CHARACTERS:
            break  # it will be refused, and looking for its end would take quadratic time
        before, after = text[start : mark.end()].rstrip(), text[mark.end() : mark.end() + 60]
        passed = quotes[start : mark.end()]
        quoting = passed.count('"') % 2 == 1 or passed.count("“") > passed.count("”")
        in_quotation = (quoting and quotes_pair_up) or mark.end() in inside
        if not in_quotation and _ends_sentence(before[-20:], after):
            sentences.append(before)
            start = mark.end()
    return [*sentences, text[start:]] if text[start:] else sentences


def is_terminated(text: str) -> bool:
    return _TERMINATED.search(text) is not None


def _without_inch_marks(text: str) -> str:
    """Replaces each inch mark with a space, so that the marks that are left are quotes."""

    def blank(match: re.Match[str]) -> str:
        if match["plain"]:
            return match[0]
        return _INCH_MARK.sub(" ", match[0][:-1]) + (match["end"] or " ")

    return _QUOTED_OR_INCHES.sub(blank, text) if '"' in text or "”" in text else text


def _ends_sentence(before: str, after: str) -> bool:
    if _TITLE.search(before) or before[:-1].isdecimal():  # the second opens an item of a list
        return False
    if _ABBREVIATION.search(before) or before.endswith(("...", "…")):
        return after[:1].isupper()
    if _INITIAL.search(before) or _SAINT_OR_STREET.search(before):
        return after[:1].isupper() and _OPENER.match(after) is not None
    if _EXCLAIMED.search(before):
        return not (after[:1].islower() or _SPEECH_TAG.match(after))
    return True


def sentences_of(context: Context, origin: str) -> list[str]:
    """Returns a context as clean, checked sentences. `origin` names it in errors."""
    if isinstance(context, str):
        sentences = split_text(clean(context, origin))
    else:
        sentences = [text for sentence in context if (text := clean(sentence, origin))]
    return list(Story(tuple(sentences), origin).sentences)
