"""Cutting running text into sentences."""

import re

from storyray.data.story import MAX_SENTENCE_CHARACTERS

_TITLES = "mr|mrs|ms|dr|prof|sgt|capt|lt|gen|rev|fr|mt|vs|e\\.g|i\\.e"
# These can also close a sentence, which a capital letter after them shows.
_SHORT_FORMS = "jr|sr|etc|inc|co|ltd|ave|blvd|lbs|oz|ft|approx|jan|feb|aug|sept|oct|nov|dec"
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
_TITLE = re.compile(rf"(?<![\w'’])(?:{_TITLES})\.$", re.IGNORECASE)
_SHORT_FORM = re.compile(rf"\b(?:{_SHORT_FORMS}|[ap]\.m)\.$", re.IGNORECASE)
_INITIAL = re.compile(r"(?<![\w'’-])(?:[A-HJ-Z]|(?:[A-Za-z]\.)+[A-Za-z])\.$")
_SAINT_OR_STREET = re.compile(r"(?<![\w'’])st\.$", re.IGNORECASE)
_OPENER = re.compile(rf"[\"'“‘]?(?:{_OPENERS})\b(?!\.)", re.IGNORECASE)
_SPEECH_TAG = re.compile(r"(?:\w+ ){1,2}(?:said|asked|yelled|shouted|cried|replied|exclaimed)\.")
_EXCLAIMED = re.compile("[!?] ?[\"'”’“«»]$")
_TERMINATED = re.compile(f"[{_STOPS}{_WIDE_STOPS}](?:[{_CLOSERS}]*| »)$")


def split_text(text: str) -> list[str]:
    """The sentences of `text`, which has single spaces. A quotation stays in one piece."""
    sentences, start = [], 0
    quotes_pair_up = text.count('"') % 2 == 0 and text.count("“") == text.count("”")
    inside = {n for found in _QUOTATION.finditer(text) for n in range(*found.span())[1:]}
    for mark in _BREAK.finditer(text):
        if mark.start() - start > 10 * MAX_SENTENCE_CHARACTERS:
            break  # it will be refused, and looking for its end would take the square of its length
        before, after = text[start : mark.end()].rstrip(), text[mark.end() : mark.end() + 60]
        quoting = before.count('"') % 2 == 1 or before.count("“") > before.count("”")
        if not ((quoting and quotes_pair_up) or mark.end() in inside) and _closes(
            before[-20:], after
        ):
            sentences.append(before)
            start = mark.end()
    return [*sentences, text[start:]] if text[start:] else sentences


def is_terminated(text: str) -> bool:
    return _TERMINATED.search(text) is not None


def _closes(before: str, after: str) -> bool:
    if _TITLE.search(before) or before[:-1].isdecimal():  # the second opens an item of a list
        return False
    if _SHORT_FORM.search(before) or before.endswith(("...", "…")):
        return after[:1].isupper()
    if _INITIAL.search(before) or _SAINT_OR_STREET.search(before):
        return after[:1].isupper() and _OPENER.match(after) is not None
    if _EXCLAIMED.search(before):
        return not (after[:1].islower() or _SPEECH_TAG.match(after))
    return True
