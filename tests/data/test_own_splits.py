"""Stories that come divided into training, validation and test sets stay so."""

import json
import logging

import datasets
import pytest

from storyray import StoryrayError, evaluate, generate, score
from storyray.data.preparation import load_stories
from storyray.data.reading import data_settings
from storyray.endings.evaluation.verdict import MIN_STORIES
from storyray.tuning.store import SweepStore
from storyray.tuning.sweep import load_sweep
from tests.data.files import write
from tests.data.test_forms import workbook
from tests.local import TINY, train_locally


def texts(word, count):
    return [
        f"Bo found {n} {word} shells. He ran home.\n\nIt rained. He slept." for n in range(count)
    ]


PARTS = {"train": texts("red", 20), "dev": texts("blue", 3), "test": texts("grey", 4)}


def colours(data, *overrides):
    with load_stories(data, data_settings(overrides)) as stories:
        parts = (stories.part(name) for name in ("training", "validation", "test"))
        return [sorted(story[0].split()[3] for story in part) for part in parts]


def by_settings(folder):
    paths = [write(folder, {f"{n}.jsonl": part}) for n, part in enumerate(PARTS.values())]
    return paths[0], f"data.validation={paths[1]}", f"data.test={paths[2]}"


GIVEN = {
    "files": lambda to: [write(to, {f"Tales_{name}-01.jsonl": p for name, p in PARTS.items()})],
    "texts": lambda to: [write(to, {f"{n}.txt": "\n---\n".join(p) for n, p in PARTS.items()})],
    "folders": lambda to: [
        write(
            to, {f"{name}/the-test-{n}.md": t for name, p in PARTS.items() for n, t in enumerate(p)}
        ),
        "data.story_per=file",
    ],
    "sheets": lambda to: [
        write(to, {"s.xlsx": workbook(**{name: zip(["text", *p]) for name, p in PARTS.items()})})
    ],
    "column": lambda _: [[{"text": t, "split": name} for name, p in PARTS.items() for t in p]],
    "datasets": lambda _: [
        datasets.DatasetDict({n: datasets.Dataset.from_dict({"text": p}) for n, p in PARTS.items()})
    ],
    "settings": by_settings,
}


@pytest.mark.parametrize("most", [20, 5])
@pytest.mark.parametrize("way", GIVEN)
def test_the_datas_own_split_is_kept_under_any_cap(tmp_path, way, most):
    found = colours(*GIVEN[way](tmp_path), f"data.max_stories={most}")

    assert found == [["red"] * most, ["blue"] * 3, ["grey"] * 4]


def test_a_missing_set_is_drawn_from_the_training_stories():
    found = colours({"train": PARTS["train"], "test": PARTS["test"]})

    assert found == [["red"] * 16, ["red"] * 4, ["grey"] * 4]


def test_a_name_that_may_be_a_title_holds_nothing_out(tmp_path):
    names = ["the-test.txt", "valentine.jsonl", "devil.jsonl"]
    data = write(
        tmp_path,
        dict(zip(names, ["Bo found 1 red shell. Yes.", PARTS["dev"], PARTS["test"]], strict=True)),
    )

    with load_stories(data, data_settings([])) as stories:
        assert (len(stories), stories.own_splits) == (8, [])


def test_a_training_story_with_a_test_context_is_neither_learned_nor_scored():
    twins = [text.replace("slept", "wept") for text in PARTS["test"]]

    with load_stories(PARTS | {"train": PARTS["train"] + twins}, data_settings([])) as stories:
        assert len(stories.part("training")) == 20
        assert {story[-1] for story in stories.part("test")} == {"He slept."}
        assert "4 more share a held-out context" in stories.summary
    with pytest.raises(StoryrayError, match="only 0 different contexts outside its own held-out"):
        colours(PARTS | {"train": twins})


def test_moving_a_story_to_another_set_changes_the_fingerprint():
    def fingerprint(parts):
        with load_stories(parts, data_settings([])) as stories:
            return stories.fingerprint

    assert fingerprint(PARTS) != fingerprint(
        dict(zip(["train", "test", "dev"], PARTS.values(), strict=True))
    )


@pytest.mark.parametrize(("count", "held_out"), [(300, 60), (800, 100), (3000, 300)])
def test_a_small_corpus_holds_out_enough_for_a_verdict(count, held_out):
    assert len(colours(texts("red", count))[2]) == held_out >= MIN_STORIES


def test_a_sweeps_copy_has_the_same_stories_and_split(tmp_path):
    rows = [{"body": t, "split": name} for name, part in PARTS.items() for t in part]
    sweep = load_sweep("smoke", ["data.columns.text=body", "data.ending=paragraph"])
    store = SweepStore(tmp_path / "sweep")

    with (
        store.open_for_training(sweep, rows),
        load_stories(rows, sweep.base.data) as original,
        load_stories(store.stories, sweep.base.data) as copy,
    ):
        assert (copy.fingerprint, list(copy.split)) == (original.fingerprint, list(original.split))


def test_other_columns_follow_their_stories():
    rows = [{"text": text, "n": n} for n, text in enumerate(PARTS["train"])]

    with load_stories(rows, data_settings([]), keep_columns=True) as stories:
        numbers = [int(story[0].split()[2]) for story in stories.part("training")]
        assert stories.other_columns("training") == [{"n": n} for n in numbers]


@pytest.mark.parametrize("credit", ["token", "stride", "group"])
def test_a_run_on_stories_in_memory_learns_closing_paragraphs(tmp_path, caplog, credit):
    caplog.set_level(logging.INFO, "storyray")
    settings = [*TINY, "data.ending=paragraph", "data.held_out=2", "data.max_context_tokens=8"]
    settings += [
        "mle={steps: 60, max_epochs: 99, learning_rate: 0.03}",
        "adversarial={steps: 1, batch_size: 4}",
    ]

    run = train_locally(tmp_path / "run", *settings, f"adversarial.credit={credit}", data=PARTS)

    (written,) = generate(run.path, ["Bo found 3 red shells. He ran home."])
    assert written.endings[0].text == "It rained. He slept."
    assert "He ran home.\n  ending:  It rained. He slept." in caplog.text
    assert "20 training, 2 validation, 2 test contexts are cut to 8 tokens" in caplog.text
    kept = map(json.loads, (run.path / "data" / "test.jsonl").read_text().splitlines())
    assert [row.get("spare", False) for row in kept] == [False, False, True, True]
    assert run.record["data"]["source"] == "the dict in memory"


def test_other_stories_are_scored_and_evaluated_with_the_runs_size_of_ending(tmp_path, caplog):
    run = train_locally(tmp_path / "run", *TINY, "data.ending=2", data=PARTS)
    others = [*texts("pink", 5), *texts("pink", 2), PARTS["train"][0], f"{'Go on. ' * 99}Oh. No."]
    file = write(tmp_path, {"s.jsonl": [{"body": text} for text in others]})

    scores = list(score(run.path, file, ["data.columns.text=body"]))
    evaluate(run.path, data=iter(others), temperatures=())

    assert [each.ending for each in scores] == ["It rained. He slept."] * 8 + ["Oh. No."]
    assert "saw only a part of 1 stories" in caplog.text
    assert "every sentence of 1 of these 7 stories" in caplog.text
    assert not run.evaluation_file.exists()
