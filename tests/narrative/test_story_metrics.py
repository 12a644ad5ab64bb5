import random

import numpy as np
import pytest
from sklearn.metrics import label_ranking_average_precision_score

from storyray import StoryrayError, evaluate, read_stories
from storyray.evaluation.estimates import values_of
from storyray.narrative.corpus import EventCorpus, EventStory
from storyray.narrative.evaluation.gold import Gold
from storyray.narrative.evaluation.story_metrics import StoryMetrics
from storyray.narrative.narrator import Narrator
from storyray.narrative.resemblance import Resemblance
from tests.degenerate import NARRATORS
from tests.local import TINY_NARRATIVE, narrate_locally

STORIES = [
    EventStory(["a1", "b1", "c1"], "x", "training"),
    EventStory(["a2", "b1", "c2"], "x", "training"),
    EventStory(["a1", "c2", "b2"], "x", "validation"),
    EventStory(["p", "q"], "y", "test"),
]


@pytest.fixture
def gold(tmp_path):
    (tmp_path / "X.gold").write_text("".join(f"@ {c}\n0 {c}1\n0 {c}2\n###\n" for c in "abc"))
    return Gold.read(tmp_path, EventCorpus(STORIES))


def test_each_measure_on_a_story_worked_by_hand(gold):
    scores = StoryMetrics(EventCorpus(STORIES), gold).measure([["b1", "c1", "a2", "c2", "q"]])

    assert values_of(scores) == pytest.approx(
        {
            "order": 1 / 3,  # of b-a, c-a and a-c; b and c are one way round in only 2 of 3 stories
            "place_order": 6 / 10,  # the places are 0.5, 1, 0, 0.75 and 1
            "topic": 4 / 5,
            "novel": 3 / 4,
            "repeats": 1 / 5,
            "source": 3 / 5,
            "length": 5,
            "distinct": 1,
            "resemblance": 0,  # p and q are no training story's words
        }
    )


def test_embeddings_are_scored_by_where_they_rank_a_sentences_cluster(gold):
    vectors = {
        "a1": [1, 0],
        "a2": [1, 0],
        "b1": [0, 1],
        "b2": [0.6, -0.8],
        "c1": [-1, 0],
        "c2": [-1, 0],
    }
    scores = values_of(gold.score_embedding(lambda texts: [vectors[text] for text in texts]))
    assert scores == pytest.approx({"average_precision": (4 + 2 / 5) / 6, "nearest": 4 / 6})


def test_mean_average_precision_equals_scikit_learns():
    labels, vectors = np.arange(30) % 4, np.random.default_rng(0).normal(size=(30, 5))
    gold = Gold({"x": {str(index): label for index, label in enumerate(labels)}}, set())
    others = ~np.eye(30, dtype=bool)
    relevant, scores = (
        matrix[others].reshape(30, 29)
        for matrix in (labels == labels[:, None], vectors @ vectors.T)
    )

    actual = gold.score_embedding(lambda texts: vectors)["average_precision"].value
    assert actual == pytest.approx(label_ranking_average_precision_score(relevant, scores))


@pytest.mark.parametrize(
    ("content", "message"),
    [("0 a1\n###", "no line opens a cluster"), ("@ z\n0 z", "another corpus")],
)
def test_gold_that_does_not_fit_is_refused(tmp_path, content, message):
    (tmp_path / "x.gold").write_text(content)
    with pytest.raises(StoryrayError, match=message):
        Gold.read(tmp_path / "x.gold", EventCorpus(STORIES))


def test_resemblance_falls_with_disorder_repetition_and_one_kind_of_story():
    one, other = ["a", "b", "c", "d"], ["w", "x", "y", "z"]
    resemblance = Resemblance(
        EventCorpus([EventStory([event], "", "training") for event in one + other])
    )

    def score(*stories):
        return resemblance(stories, [one, other]).value

    assert score(other, one) == 1
    assert score(one[::-1], other) == pytest.approx((1 / 4 + 1) / 2)
    assert score(one * 3, other) == pytest.approx((1 / 2 + 1) / 2)
    assert score(one, one[:3]) == pytest.approx(1 / 2)
    assert score(one, other, one, other) == pytest.approx(1 / 2)


@pytest.mark.parametrize("narrator", NARRATORS)
def test_a_degenerate_narrator_is_not_said_to_help(narrative_run, scripts, monkeypatch, narrator):
    generate, training = Narrator.generate, narrative_run.corpus.split("training")

    def spoil_the_agent(self, method, *arguments, **options):
        stories = generate(self, method, *arguments, **options)
        return NARRATORS[narrator](training, stories) if method == "agent" else stories

    sound = evaluate(narrative_run.path, gold=scripts, stories=60)
    monkeypatch.setattr(Narrator, "generate", spoil_the_agent)
    spoilt = evaluate(narrative_run.path, gold=scripts, stories=60)
    narrative_run.evaluation_file.unlink()

    assert spoilt["agent"]["resemblance"] < sound["agent"]["resemblance"]
    assert spoilt["helped"] != "yes"


def test_a_few_stories_give_no_verdict(tiny_narrative_run):
    assert (
        "2 from each method, and it takes 30"
        in evaluate(tiny_narrative_run.path, stories=2)["verdict"]
    )
    assert (
        "4 held out for test, and it takes 10"
        in evaluate(tiny_narrative_run.path, stories=30)["verdict"]
    )


def test_on_the_real_corpus_people_keep_the_agreed_order_and_shuffling_loses_it(corpora):
    folder, rng = corpora / "scheherazade", random.Random(0)
    stories = list(read_stories(folder))
    splits = ["test", *["training"] * 510]
    corpus = EventCorpus(
        [EventStory(s.sentences, s.topic, at) for s, at in zip(stories, splits, strict=True)]
    )
    metrics = StoryMetrics(corpus, Gold.read(folder, corpus))

    people = metrics.measure([story.sentences for story in stories])
    shuffled = metrics.measure([rng.sample(s.sentences, len(s.sentences)) for s in stories])

    assert (sum(len(story.sentences) for story in stories), len(corpus.topics)) == (6523, 9)
    assert people["order"].value > 0.99
    assert shuffled["order"].value == pytest.approx(0.5, abs=0.03)


def test_seeds_are_pooled_other_set_ups_are_refused_and_chance_is_not_called_help(
    tmp_path, tiny_narrative_run
):
    def variant(name, *changes):
        return narrate_locally(
            tmp_path / name, *TINY_NARRATIVE, "data.max_stories=200", "data.held_out=10", *changes
        ).path

    idle = "ddpg.actor_learning_rate=1e-30"
    metrics = evaluate(variant("a", idle), variant("b", idle, "seed=1"), stories=50)

    assert metrics["agent"] == metrics["untrained"]
    assert metrics["helped"] == "unclear"
    assert "over 2 seeds" in metrics["verdict"]
    lengths = [run["length"] for run in metrics["runs"]]
    assert metrics["agent"]["length"] == pytest.approx(sum(lengths) / 2)
    with pytest.raises(StoryrayError, match=r"differ in .*ddpg\.actor_learning_rate"):
        evaluate(tiny_narrative_run.path, tmp_path / "a")
    with pytest.raises(StoryrayError, match="--cloze is no option for a run of the narrative"):
        evaluate(tiny_narrative_run.path, cloze="items.csv")
