"""The manual's commands and Python, run in its order in one folder, as a reader would.

Every recipe is shrunk, tiny models stand in for the Hub's, and one process stands in for Ray.
"""

import contextlib
import csv
import re
import shlex
from pathlib import Path

import pytest
import typer

import storyray.api.checks
import storyray.api.reward
import storyray.api.train
from storyray.cli import evaluation
from storyray.cli.main import app
from storyray.config.loading import replace
from storyray.data.sample import sample_stories
from storyray.distributed import session
from storyray.systems.local_training import train_in_process
from storyray.systems.recipes import bundled_recipes, load_settings
from storyray.tuning.sweep import load_sweep
from tests.local import TINY, TINY_NARRATIVE
from tests.rewards.test_models import write_ratings
from tests.scripts import write_scripts

ROOT = Path(__file__).parents[1]
# Later pages use the runs that these make.
FIRST = ["README.md", "docs/tutorial.md"]
PAGES = [*FIRST, *sorted({f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")} - {*FIRST})]
ON_RAY = ("tune", "doctor", "bench scaling", "bench ddpg", "bench preparation", "s3://")
"""These are only parsed here. Tests that start Ray or a cluster run them."""


def blocks(page):
    return re.findall(
        r"```(bash|python|yaml)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL
    )


def commands(block):
    for line in block.replace("\\\n", "").replace("make demo", "storyray demo").splitlines():
        for part in line.split("&&"):
            words = shlex.split(part, comments=True)
            if "storyray" in words and words[0] in ("storyray", "ray"):
                yield words[words.index("storyray") + 1 :]


@pytest.mark.parametrize("page", PAGES)
def test_every_command_parses_and_its_settings_load(page, tmp_path):
    for language, block in blocks(page):
        if language == "yaml" and block.startswith("extends"):
            (tmp_path / "recipe.yaml").write_text(block)
            load_settings(tmp_path / "recipe.yaml")
        for words in commands(block) if language == "bash" else ():
            command = typer.main.get_command(app)
            while hasattr(command, "commands"):
                command, words = command.commands[words[0]], words[1:]
            given = command.make_context("storyray", words).params
            if given.get("recipe") in bundled_recipes():
                load_settings(given["recipe"], given.get("overrides") or ())
            if "sweep" in given:
                load_sweep(given["sweep"], given["overrides"] or ())


@pytest.fixture
def reader(tmp_path, hub, monkeypatch):
    def shrunk(recipe, overrides, run_format):
        wanted = load_settings(recipe, overrides)
        if wanted.system == "narrative":
            return load_settings(recipe, [*overrides, *TINY_NARRATIVE])
        sizes = [*TINY, "adversarial.batch_size=8", "data.max_ending_tokens=16"]
        stand_ins = {
            "generator.pretrained": wanted.generator.pretrained and str(hub / "llama"),
            "discriminator.encoder": wanted.discriminator.encoder and str(hub / "bert"),
        }
        downloads = (n for n, r in wanted.rewards.items() if r.classifier or r.model == "quality")
        for name in downloads:
            stand_ins[f"rewards.{name}"] = {
                "model": None,
                "classifier": str(hub / "distilbert"),
                "label": "LABEL_1",
            }
        return replace(load_settings(recipe, [*overrides, *sizes]), stand_ins)

    monkeypatch.setattr(storyray.api.train, "load_settings", shrunk)
    monkeypatch.setattr(storyray.api.train, "trainer_for", lambda system: train_in_process)
    monkeypatch.setattr(session, "connect", lambda *arguments: contextlib.nullcontext())
    monkeypatch.setattr(storyray.api.checks, "check_roles_fit", lambda settings: None)
    monkeypatch.setattr(evaluation, "DEFAULT_JUDGE", str(hub / "llama"))
    monkeypatch.setattr(storyray.api.reward, "DEFAULT_BASE", str(hub / "llama"))
    monkeypatch.chdir(tmp_path)
    write_ratings(Path("ratings.jsonl"), sample_stories(12))
    stories = [story.sentences[-5:] for story in sample_stories(400) if len(story.sentences) > 4]
    items = [[*story, other[-1], 1] for story, other in zip(stories[-9:], stories, strict=False)]
    five = [f"sentence{n}" for n in range(1, 6)]
    for name, rows in {
        "stories.csv": [five, *stories],
        "rocstories/train.csv": [five, *stories],
        "story_cloze/val_2016.csv": [
            [*five[:4], "ending1", "ending2", "AnswerRightEnding"],
            *items,
        ],
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        with Path(name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    Path("scheherazade").mkdir()
    write_scripts(Path("scheherazade"))
    Path("scheherazade/tea.story").rename("scheherazade/robbery.story")
    Path("scheherazade/tea.gold").rename("scheherazade/robbery.gold")


def follow(page, skipped=ON_RAY):
    names, ran = {}, 0
    for language, block in blocks(page):
        if language == "python" and (file := re.match(r"# (\w+\.py)\n", block)):
            Path(file[1]).write_text(block)
        elif language == "python" and "connect()" not in block:
            exec(block, names)
        for words in commands(block) if language == "bash" else ():
            line = " ".join(words)
            if line.startswith(skipped) or ON_RAY[-1] in line or "sweeps/" in line:
                continue
            if line.startswith("study rate"):  # it needs a server, which its own tests start
                continue
            if line.startswith("study score"):
                rate_everything(Path(words[2], "sheets"))
            expanded = [
                str(each) for w in words for each in (sorted(Path().glob(w)) if "*" in w else [w])
            ]
            quick = ["--seconds", "0.1", "--batches", "2"] * line.startswith("bench credit")
            assert not app([*expanded, *quick], standalone_mode=False), line
            ran += 1
    return ran


def rate_everything(sheets):
    for sheet in sheets.glob("*.csv"):
        with sheet.open(newline="", encoding="utf-8-sig") as file:
            header, *rows = csv.reader(file)
        answer = "2" if header[-1] == "score" else "A"
        with sheet.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *([*row[:-1], answer] for row in rows)])


def test_the_readme_and_the_tutorial_can_be_followed(reader):
    assert follow("README.md", (*ON_RAY, "demo")) >= 7  # the slow test and CI run the demo
    assert follow("docs/tutorial.md") >= 5
    assert all(Path("runs", name, "report.html").is_file() for name in ("first", "tutorial"))


def test_the_tutorials_example_file_is_read(tmp_path):
    example = re.search(r"```csv\n(.*?)```", (ROOT / FIRST[1]).read_text("utf-8"), re.DOTALL)
    (tmp_path / "stories.csv").write_text(example[1])
    stories = storyray.read_stories(str(tmp_path / "stories.csv"))
    assert [len(story.sentences) for story in stories] == [3, 3]


@pytest.mark.slow
def test_the_whole_manual_can_be_followed(reader):
    assert sum(map(follow, PAGES)) > 40
