import random

import numpy as np
import pytest
from nltk.translate.bleu_score import SmoothingFunction, corpus_bleu, sentence_bleu

from storyray.data.seen_sentences import SeenSentences
from storyray.endings.evaluation import text_metrics as text

SMOOTHED = {"smoothing_function": SmoothingFunction().method1}


def sentences(seed, count=30):
    rng = random.Random(seed)
    return [" ".join(rng.choices("abcde", k=rng.randint(1, 9))) for _ in range(count)]


def test_distinct_n_is_over_all_the_words_written_whatever_their_case():
    endings = ["The cat ran.", "the CAT sat."]
    assert [text.distinct(endings, order).value for order in (1, 2)] == [5 / 8, 5 / 8]
    assert text.distinct(["a b", "b a"], 2).value == 2 / 4  # no pair spans two endings


def test_the_uncertainty_of_distinct_n_is_that_of_leaving_each_ending_out():
    endings = sentences(0, 8)
    whole = text.distinct(endings, 2)

    without = [text.distinct(endings[:n] + endings[n + 1 :], 2).value for n in range(8)]

    assert whole.stories == pytest.approx([8 * whole.value - 7 * each for each in without])


@pytest.mark.parametrize("seed", range(3))
def test_bleu_and_self_bleu_equal_nltks(seed):
    ours, theirs = sentences(seed), sentences(seed + 10)
    split = [each.split() for each in ours]

    corpus = corpus_bleu([[each.split()] for each in theirs], split, **SMOOTHED)
    among = [sentence_bleu(split[:n] + split[n + 1 :], split[n], **SMOOTHED) for n in range(30)]

    assert text.bleu(ours, theirs).value == pytest.approx(corpus)
    assert text.self_bleu(ours).stories == pytest.approx(among)


def test_empty_endings_have_figures():
    figures = [text.distinct(["", ""], 1), text.self_bleu([""]), text.bleu(["", ""], ["a", "b"])]
    assert [each.value for each in figures] == [0, 0, 0]
    assert np.isfinite([each.stories[0] for each in figures]).all()


def test_an_ending_is_copied_when_nearly_all_of_it_is_a_passage_of_its_context():
    context = ["Mia had lost her grey cat.", "She searched every street."]
    endings = ["she searched every street.", "Bo had lost her grey cat.", "Mia found her cat.", ""]

    assert text.copied_from_context(endings, [context] * 4).stories == [1, 1, 0, 0]


def test_a_training_sentence_is_known_whatever_its_case_and_punctuation():
    seen = SeenSentences.of(["Mia didn't go.", *sentences(0, 200)])
    assert seen.has(["mia didn ' t go !", "Mia did go.", "zzz"]).tolist() == [True, False, False]
