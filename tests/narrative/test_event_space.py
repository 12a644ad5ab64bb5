import pytest
import torch

from storyray import StoryrayError, read_stories
from storyray.narrative import features
from storyray.narrative.features import PARSER, load_parser, terms_of
from storyray.narrative.run import NarrativeRun
from storyray.systems.local_training import train_in_process
from storyray.systems.opening import open_for_training
from storyray.systems.recipes import load_settings
from tests.local import TINY_NARRATIVE, narrate_locally
from tests.scripts import step_of

CLEAN = "0 Zoë woke.\n1 3 birds sang.\n###\n2 She left.\n3 It rained.\n###\n"


def read(file):
    return [(story.topic, *story.sentences) for story in read_stories(file)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("###", "\n### \n\n"),
        "###\n" + CLEAN.removesuffix("###\n"),
        CLEAN.replace("0 ", "0\t").replace("2 ", " 2.  "),
        "Zoë woke.\n3 birds sang.\n###\nShe left.\nIt rained.",
    ],
    ids=["clean", "windows", "blank lines", "rules first", "tabs and dots", "no ids"],
)
def test_a_story_file_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "A day.STORY").write_bytes(content.encode())
    (tmp_path / "A day.gold").write_text("@ waking\n0 Zoë woke.\n###\n")

    assert read(tmp_path) == [
        ("A day", "Zoë woke.", "3 birds sang."),
        ("A day", "She left.", "It rained."),
    ]


@pytest.mark.parametrize(
    ("line", "cause"), [("My stories", "not an id and a"), ("17", "an id and no")]
)
def test_a_line_unlike_the_others_is_refused_by_number(tmp_path, line, cause):
    (tmp_path / "a.story").write_text(f"{line}\n{CLEAN}")
    with pytest.raises(StoryrayError, match=rf"a\.story, line 1: .* {cause} sentence"):
        read(tmp_path)


def test_a_topic_column_names_the_topic_and_the_file_does_otherwise(tmp_path):
    (tmp_path / "mixed.csv").write_text("text, Topic\nA b. C d.,pets\nE f. G h.,\n")
    assert [topic for topic, *_ in read(tmp_path)] == ["pets", "mixed"]


def test_dependency_features_are_the_lemmas_of_each_relations_head_and_modifier():
    pytest.importorskip(PARSER)
    (terms,) = terms_of("dependencies", ["John bought the rings."])

    assert set(terms) == {
        *("H_nsubj=buy", "M_nsubj=john", "H_ROOT=buy", "M_ROOT=buy"),
        *("H_det=ring", "M_det=the", "H_dobj=buy", "M_dobj=ring"),
    }


def test_without_the_parser_the_paper_recipe_says_how_to_get_it(tmp_path, monkeypatch):
    load_parser.cache_clear()
    monkeypatch.setattr(features, "PARSER", "not_installed")

    with pytest.raises(StoryrayError, match=r"pip install .*spacy download not_installed"):
        narrate_locally(tmp_path, *TINY_NARRATIVE, recipe="narrative-paper")
    narrate_locally(tmp_path, *TINY_NARRATIVE)  # the folder was left fit for another try


def test_an_unseen_sentence_lands_by_its_paraphrases_in_meaning_theme_and_place(narrative_run):
    space = narrative_run.load_events()
    new = space.embed(["A kettle was what Bo wanted.", "Bo stood on the pier.", "日本語"])
    known = space.embed(space.sentences)

    nearest = (new.meaning @ known.meaning.T).argmax(1)
    assert [step_of(space.sentences[n]) for n in nearest[:2]] == [("tea", 0), ("voyage", 7)]
    assert (new.theme[:2] * known.theme[nearest[:2]]).sum(1).min() > 0.9
    assert new.place[0] < 0.3 < 0.7 < new.place[1]
    assert torch.isfinite(new.packed).all()


@pytest.mark.slow
def test_on_the_real_corpus_stories_share_their_topics_theme_and_no_two_topics_merge(
    tmp_path, corpora
):
    settings, run = load_settings("narrative", ["logging.validations=1"]), NarrativeRun.at(tmp_path)
    with open_for_training(run, settings, corpora / "scheherazade", None) as corpus:
        train_in_process(run, corpus, False, lambda progress: None, until="skipgram")

    space = run.load_events()
    means = torch.stack(
        [
            space.embed([e for s in corpus.on_topic(t) for e in s]).theme.mean(0)
            for t in corpus.topics
        ]
    )
    assert means.norm(dim=1).min() > 0.9
    assert (means @ means.T).fill_diagonal_(0).max() < 0.55
