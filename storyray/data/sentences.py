"""Splits running text into sentences."""

import re
from collections.abc import Callable, Sequence

from storyray.data.story import MAX_SENTENCE_CHARACTERS, Story, clean
from storyray.errors import StoryrayError

SentenceSplitter = Callable[[str], list[str]]
Context = str | Sequence[str]

_TITLES = "mr|mrs|ms|dr|prof|sgt|capt|lt|gen|rev|fr|mt|vs|e\\.g|i\\.e"
# These can also close a sentence, which a capital letter after them shows.
_ABBREVIATIONS = "jr|sr|etc|inc|co|ltd|ave|blvd|lbs|oz|ft|approx|jan|feb|aug|sept|oct|nov|dec"
_OPENERS = "a|an|the|i|he|she|it|we|you|they|his|her|my|our|their|then|but|when|after|now|so|there"

_STOPS, _WIDE_STOPS, _CLOSERS = ".!?…؟।۔։።", "。！？", "\"'”’“«»)\\]」』）"

# The first mark is matched before anything else, which lets `re` skip ahead to it.
_BREAK = re.compile(
    f"[{_STOPS}{_WIDE_STOPS}](?:(?<=[{_WIDE_STOPS}])[{_WIDE_STOPS}]*[」』”’）]* ?"
    f"|(?<=[{_STOPS}])(?<![{_STOPS}].)[{_STOPS}]*+(?: »|[{_CLOSERS}]*) )"
)
# Double quotes are counted. A single one is also an apostrophe, so it must close after punctuation.
_QUOTATION = re.compile(
    r"«[^«»]*+»|»(?=\w)[^«»]*+«|„[^„“”]*+[“”]|「[^「」]*+」|『[^『』]*+』"
    r"|(?<!\S)['‘](?:[^'‘’]|(?<=\w)['’](?=\w))*+(?<=[.,!?…])['’]"
)
_WORD = re.compile(r"\w")
_MAY_QUOTE = re.compile("[«»„「『‘]|'(?<!\\S')")
_TREEBANK_QUOTATION = re.compile("``(?:(?!``|'').)*+''")
_INCH_MARK = re.compile(r'(?<=[\d¼-¾⅐-⅞])["”]|(?<=\d[.,])["”](?!\w)')
# A mark after a number closes an open quotation, unless a later mark plainly does.
_QUOTED_OR_INCHES = re.compile(
    rf'{_INCH_MARK.pattern}|["“](?:[^"“”]|{_INCH_MARK.pattern})*+(?<=\S)(?P<end>["”])(?!\w)'
    r'|(?P<plain>["“][^"“”]*+["”])'
)
_SHORT_FORMS = frozenset(f"{_TITLES}|{_ABBREVIATIONS}|st".split("|"))
_TITLE = re.compile(rf"(?<![\w'’])(?:{_TITLES})\.$", re.IGNORECASE)
_ABBREVIATION = re.compile(rf"\b(?:{_ABBREVIATIONS}|[ap]\.m)\.$", re.IGNORECASE)
_INITIAL = re.compile(r"(?<![\w'’-])(?:[A-HJ-Z]|(?:[A-Za-z]\.)+[A-Za-z])\.$")
_SAINT_OR_STREET = re.compile(r"(?<![\w'’])st\.$", re.IGNORECASE)
_OPENER = re.compile(rf"[\"'“‘]?(?:{_OPENERS})\b(?!\.)", re.IGNORECASE)
_FIRST_SPEECH_TAG = re.compile(
    r"(?:\w+ ){1,2}(?:said|asked|yelled|shouted|cried|replied|exclaimed)\."
)
_SPEECH_VERB = (
    "said|says|repl(?:ies|ied)|cr(?:ies|ied)|thinks|thought|sings|sang|tells|told|beg(?:s|ged)"
    "|sob(?:s|bed)|snap(?:s|ped)|hiss(?:es|ed)|(?:ask|yell|shout|exclaim|whisper|call|scream|answer"
    "|mutter|murmur|wonder|add|roar|growl|squeak|gasp|groan|moan|wail|demand|insist|plead|warn"
    "|explain|suggest|repeat|respond|sigh|laugh|cheer|bellow|shriek|squeal|chirp)(?:s|ed)"
    "|(?:[ei]nquir|giggl|grumbl|mumbl|announc|declar|agre|chuckl)e[sd]"
)
_SPEAKER = r"(?!(?:Then|But|So|And|When|After|As|No|Nobody)\b)(?:[\w'’-]+ |(?:Mrs?|Ms|Dr)\. ){1,3}"
# Before a new quotation, as in `Tom said, "No."`, the words open a sentence of their own.
_SPEECH_TAG = re.compile(
    rf"{_SPEAKER}(?:{_SPEECH_VERB})\b(?! not| no |[\w ]*[,:]? +(?:[\"“‘']|`` )[A-Z])"
    r"(?P<ends> ?\.)?"
)
_CLOSED_QUOTATION = re.compile(f"([{_STOPS}]) ?(?:''|[\"'”’“«»])$")
_EXCLAIMED = re.compile("[!?] ?[\"'”’“«»]$")
_SPACE_AFTER_WIDE_STOP = re.compile(f"([{_WIDE_STOPS}][」』”’）]*) ")
_TERMINATED = re.compile(f"[{_STOPS}{_WIDE_STOPS}](?:[{_CLOSERS}]*| »)$")


def split_text(text: str, first_version: bool = False) -> list[str]:
    """Returns the sentences of `text`, which must have single spaces. A quotation stays whole.

    The `first_version` knows no inch marks, no tokenised text and only a few speech tags.
    """
    sentences, start = [], 0
    quotes = text if first_version else _without_inch_marks(text)
    counted = ('"' in quotes or "“" in quotes) and (
        quotes.count('"') % 2 == 0 and quotes.count("“") == quotes.count("”")
    )
    treebank = not first_version and "''" in text
    quotations = list(_QUOTATION.finditer(text)) if _MAY_QUOTE.search(text) else []
    if treebank:
        quotations += _TREEBANK_QUOTATION.finditer(text)
    inside = quotations and {n for match in quotations for n in range(*match.span())[1:]}
    for mark in _BREAK.finditer(text):
        if mark.start() - start > 10 * MAX_SENTENCE_CHARACTERS:
            break  # it will be refused, and looking for its end would take quadratic time
        end = mark.end()
        if treebank and text[end : end + 3] in ("''", "'' "):
            end += 3
        if end in inside or (counted and _is_quoting(quotes[start:end])):
            continue
        before = text[start:end].rstrip()
        if not (first_version or (_WORD.search(before) and _WORD.search(text, end, end + 99))):
            continue  # marks alone are no sentence
        if _ends_sentence(before[-20:], text[end : end + 60], first_version):
            sentences.append(before)
            start = end
    return [*sentences, text[start:]] if text[start:] else sentences


def joined(sentences: Sequence[str]) -> str:
    """Joins sentences into running text. Chinese and Japanese put no space between them."""
    return _SPACE_AFTER_WIDE_STOP.sub(r"\1", " ".join(sentences))


def is_terminated(text: str) -> bool:
    return _TERMINATED.search(text) is not None


def _without_inch_marks(text: str) -> str:
    """Replaces each inch mark with a space, so that the marks that are left are quotes."""

    def blank(match: re.Match[str]) -> str:
        if match["plain"]:
            return match[0]
        return _INCH_MARK.sub(" ", match[0][:-1]) + (match["end"] or " ")

    return _QUOTED_OR_INCHES.sub(blank, text) if '"' in text or "”" in text else text


def _is_quoting(text: str) -> bool:
    return text.count('"') % 2 == 1 or text.count("“") > text.count("”")


def _ends_sentence(before: str, after: str, first_version: bool) -> bool:
    if not first_version:  # tokenised text has a space before each mark
        if after[:2] in (".", "!", "?", ". ", "! ", "? "):
            return False
        before = before.replace(" .", ".")
    word = before[before.rfind(" ") + 1 : -1]
    if len(word) > 1 and word.isascii() and word.isalpha() and word.lower() not in _SHORT_FORMS:
        return True  # as most do
    if _TITLE.search(before) or before[:-1].isdecimal():  # the second opens an item of a list
        return False
    if _ABBREVIATION.search(before) or before.endswith(("...", "…")):
        return after[:1].isupper()
    if _INITIAL.search(before) or _SAINT_OR_STREET.search(before):
        return after[:1].isupper() and _OPENER.match(after) is not None
    if first_version:
        continues = after[:1].islower() or _FIRST_SPEECH_TAG.match(after)
        return not (continues and _EXCLAIMED.search(before))
    if closed := _CLOSED_QUOTATION.search(before):
        tag, lower = _SPEECH_TAG.match(after), after[:1].islower()
        return not ((lower or tag) if closed[1] in "!?" else tag and (lower or tag["ends"]))
    return True


def sentences_of(context: Context, origin: str) -> list[str]:
    """Returns a context as clean, checked sentences. `origin` names it in errors."""
    if isinstance(context, str):
        sentences = split_text(clean(context, origin))
    else:
        sentences = [text for sentence in context if (text := clean(sentence, origin))]
    if problem := Story(tuple(sentences), origin).excess if sentences else "the story is empty":
        raise StoryrayError(f"{origin}: {problem}.")
    return sentences
