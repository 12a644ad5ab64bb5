"""`datasets` itself reads a local folder that is laid out as a Hub repository is."""

import json
from pathlib import Path

import datasets
import pytest
import yaml

from storyray import StoryrayError
from storyray.config.data import DataSettings
from storyray.data import reading
from storyray.data.hub import read_hub
from storyray.data.preparation import load_stories
from storyray.data.rules import Reading, split_named
from storyray.data.splitting import SPLITS

DAMAGED = None
"""In place of a number of stories: a file that fails whatever fetches and reads it."""


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Makes `owner/set`, given the number of stories in each file of each split."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reading, "_is_hub_name", lambda data: True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def publish(**splits):
        (folder := Path("owner/set")).mkdir(parents=True)
        for split, sizes in splits.items():
            for part, size in enumerate(sizes):
                rows = (json.dumps({"text": f"It is {split} {n}. Yes."}) for n in range(size or 0))
                (folder / f"{split}-{part}.jsonl").write_text("\n".join(rows) or '{"text": ')
        files = [{"split": split, "path": f"{split}-*"} for split in splits]
        card = yaml.safe_dump({"configs": [{"config_name": "default", "data_files": files}]})
        (folder / "README.md").write_text(f"---\n{card}---\n")

    return publish


def splits_read(name, **options):
    return [story.sentences[0].split()[2] for story in read_hub(name, Reading(**options))]


@pytest.mark.parametrize("stream", [False, True])
def test_only_the_training_splits_or_the_one_named_are_fetched(publish, stream):
    publish(spring=[2], eval=[DAMAGED], winter=[1], test=[1])

    assert splits_read("owner/set", stream=stream) == ["spring", "spring", "winter"]
    assert splits_read("owner/set:test", stream=stream) == ["test"]
    with pytest.raises(StoryrayError, match="owner/set:eval cannot be read"):
        splits_read("owner/set:eval", stream=stream)
    with pytest.raises(StoryrayError, match="as in owner/set:spring or owner/set:eval or"):
        splits_read("owner/set:other", stream=stream)


@pytest.mark.parametrize("fetched_by", ["storyray", "datasets"])
def test_a_set_that_was_fetched_is_read_offline(publish, fetched_by):
    publish(train=[2], extra=[1], test=[1])
    Path("owner/set").rename("set")  # a local folder is cached under its last name alone
    if fetched_by == "storyray":
        splits_read("set")
    else:
        datasets.load_dataset("set")
    Path("set").rename("gone")

    for stream in (False, True):
        assert splits_read("set", stream=stream) == ["train", "train", "extra"]


def test_fetching_some_splits_hides_none_from_later_readers(publish):
    publish(train=[1], test=[1])

    assert splits_read("owner/set") == ["train"]
    assert splits_read("owner/set:test") == ["test"]
    assert list(datasets.load_dataset("owner/set")) == ["train", "test"]


def test_a_cap_on_the_stories_fetches_no_later_file(publish):
    publish(train=[200, DAMAGED])

    with load_stories("owner/set", DataSettings(max_stories=5)) as stories:
        assert (len(stories), stories.capped) == (5, True)


@pytest.mark.parametrize("most", [None, 4])
def test_a_run_keeps_the_sets_own_splits(publish, most):
    publish(train=[6], eval=[2], test=[3])

    with load_stories("owner/set", DataSettings(max_stories=most)) as stories:
        parts = [[s[0].split()[2] for s in stories.part(name)] for name in SPLITS[:3]]

    assert parts == [["eval"] * 2, ["test"] * 3, ["train"] * (most or 6)]


def test_a_run_that_began_on_a_split_called_eval_still_reads_it(publish):
    publish(train=[1], eval=[1], dev=[1])

    assert splits_read("owner/set", rules=1) == ["train", "eval"]


def test_a_name_for_held_out_stories_is_known_in_any_case_and_place():
    held_out = ["eval", "Evaluation", "dev", "val", "TEST", "ood_test", "storyDev", "held_out"]
    training = [
        "train",
        "train_sft",
        "spring2016",
        "medieval",
        "latest",
        "CONTEST",
        "valentines",
        "devil",
    ]

    found = (name for name in held_out + training if split_named(name) in ("validation", "test"))

    assert list(found) == held_out
