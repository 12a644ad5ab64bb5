"""Turns a sentence into weighted terms, which are SkipGram's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, pairwise
from typing import Any

import torch

from storyray.data.tokenizer import words_of
from storyray.errors import StoryrayError
from storyray.narrative.skipgram import TermBatch

PARSER = "en_core_web_sm"

_STEM_LENGTH = 4
_MAX_TERMS = 128
_SMALL_CORPUS = 200  # sentences, below which too few terms occur twice


@dataclass(frozen=True)
class Features:
    """The vocabulary of terms in the order of their ids, each with its weight."""

    kind: str
    weights: dict[str, float]

    @classmethod
    def fit(cls, kind: str, sentences: Sequence[str]) -> "Features":
        """Builds the vocabulary in order of first use. Words are weighted by their IDF."""
        from sklearn.feature_extraction.text import TfidfVectorizer

        documents = terms_of(kind, sentences)
        vocabulary = list(dict.fromkeys(chain(*documents)))
        if kind == "dependencies":
            return cls(kind, dict.fromkeys(vocabulary, 1.0))
        tfidf = TfidfVectorizer(analyzer=list, vocabulary=vocabulary, smooth_idf=False)
        frequencies = tfidf.fit_transform(documents).getnnz(axis=0)
        # A term of one sentence alone could only memorise that sentence's story.
        min_df = 1 if len(sentences) < _SMALL_CORPUS else 2
        rows = zip(vocabulary, tfidf.idf_.tolist(), frequencies, strict=True)
        return cls(kind, {term: idf for term, idf, frequency in rows if frequency >= min_df})

    def encode(self, sentences: Sequence[str]) -> TermBatch:
        """Returns term ids with L2-normalised weights. Id 0 pads, and unknown terms are dropped."""
        ids = {term: index for index, term in enumerate(self.weights, start=1)}
        rows = [
            [ids[term] for term in terms if term in ids][:_MAX_TERMS]
            for terms in terms_of(self.kind, sentences)
        ]
        width = max(1, *map(len, rows))
        terms = torch.tensor([row + [0] * (width - len(row)) for row in rows])
        weights = torch.tensor([0.0, *self.weights.values()])[terms]
        return TermBatch(terms, torch.nn.functional.normalize(weights, dim=1))


def terms_of(kind: str, sentences: Sequence[str]) -> list[list[str]]:
    if kind == "words":
        return [_word_terms(sentence) for sentence in sentences]
    return [_dependency_terms(parsed) for parsed in load_parser().pipe(sentences)]


@cache
def load_parser() -> Any:
    try:
        import spacy

        return spacy.load(PARSER, exclude=["ner"])
    except (ImportError, OSError):
        raise StoryrayError(
            "skipgram.features=dependencies needs spaCy, which is the `parser` extra, and its "
            f"English model. Run: pip install 'spacy<4' && python -m spacy download {PARSER} "
            f"(conda-forge has it as spacy-model-{PARSER}). Or set skipgram.features=words."
        ) from None


def _word_terms(sentence: str) -> list[str]:
    tokens = words_of(sentence)
    words = [word for word in tokens if word[0].isalnum()] or tokens
    # A stem is a prefix, which suits any language. Importing nltk would add seconds to `narrate`.
    stems = (f"{word[:_STEM_LENGTH]}-" for word in words)
    pairs = (f"{left} {right}" for left, right in pairwise(["^", *words]))
    return list(dict.fromkeys([*words, *stems, *pairs]))


def _dependency_terms(parsed: Any) -> list[str]:
    """Returns a term for each filled slot of the paper's [H_dep1 H_dep2 ... M_dep1 M_dep2 ...].

    A relation has one pair of slots, so where it occurs twice the first fills them.
    """
    slots: dict[str, str] = {}
    for token in parsed:
        if token.dep_ != "punct":
            slots.setdefault(f"H_{token.dep_}", token.head.lemma_.lower())
            slots.setdefault(f"M_{token.dep_}", token.lemma_.lower())
    return [f"{slot}={lemma}" for slot, lemma in slots.items()]
