"""`score`, and `generate --best-of`, which chooses by it."""

import json
import shutil

import pytest

import storyray
from storyray import StoryrayError
from storyray.api import checks
from storyray.cli.main import app
from storyray.config.loading import replace, to_yaml
from storyray.data.sample import sample_stories
from storyray.endings import scoring
from storyray.endings.run import EndingRun
from storyray.models.hardware import Hardware
from storyray.rewards.judge import LanguageJudge
from tests.rewards import functions

STORIES = [story.sentences for story in sample_stories(5, seed=1)]
CONTEXTS = [story[:-1] for story in STORIES]
SHORT = {"function": "tests.rewards.functions:brevity", "weight": 30}


@pytest.fixture
def with_rewards(tiny, tmp_path):
    """Makes a copy of a run whose settings name other rewards, as a stranger's could."""

    def copy(**rewards):
        run = EndingRun(shutil.copytree(tiny.path, tmp_path / "run"))
        (run.path / "settings.yaml").write_text(
            to_yaml(replace(run.settings, {"rewards": rewards}))
        )
        return run

    return copy


def test_the_total_is_the_weighted_sum_of_unweighted_scores(with_rewards, tmp_path, capsys):
    stops = {"function": "tests.rewards.functions:sentences", "reads": "story", "weight": 0}
    run = with_rewards(discriminator={"weight": 0.5}, short=SHORT, stops=stops)
    (tmp_path / "stories.json").write_text(json.dumps(STORIES))
    command = ["score", str(run.path), "--input", str(tmp_path / "stories.json")]

    app([*command, "--json", "--trust-functions"], standalone_mode=False)
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    app([*command, "rewards.stops=null", "--trust-functions"], standalone_mode=False)
    heading, *rows = capsys.readouterr().out.splitlines()

    assert heading.split() == ["total", "discriminator", "short", "ending"]
    for story, line, row in zip(STORIES, lines, rows, strict=True):
        (short,) = functions.brevity(story[-1:])
        assert line["rewards"] == pytest.approx({"short": short, "stops": len(story)})
        assert line["total"] == pytest.approx(0.5 * line["discriminator"] + 30 * short)
        assert row.strip().startswith(f"{line['total']:.3f}")
        assert row.endswith(story[-1])


@pytest.mark.parametrize("stage", ["mle", "adversarial"])
def test_the_discriminator_agrees_with_generate_in_any_order_of_stories(tiny, stage):
    written = storyray.generate(tiny.path, CONTEXTS, stage=stage, count=3)
    pairs = [([*done.context, each.text], each.score) for done in written for each in done.endings]
    stories, expected = zip(*pairs[1::2], *pairs[2::2], strict=True)

    found = [score.discriminator for score in storyray.score(tiny.path, stories, stage=stage)]

    assert found == pytest.approx(expected, abs=1e-5)


def test_stories_are_streamed_and_a_shared_context_is_read_once(tiny, monkeypatch):
    read, original = [], scoring.encode_contexts
    monkeypatch.setattr(scoring, "_BATCH_SIZE", 6)
    monkeypatch.setattr(
        scoring, "encode_contexts", lambda *given: read.extend(given[0]) or original(*given)
    )
    stories = iter([[*context, f"It was {n}."] for n in range(10) for context in CONTEXTS[:2]])

    next(storyray.score(tiny.path, stories))

    assert (read, len(list(stories))) == (CONTEXTS[:2], 14)


def test_a_judge_adds_its_coherence_and_nothing_to_the_total(tiny, hub, tmp_path, capsys):
    name, stories = str(hub / "llama"), [*STORIES, [*CONTEXTS[-1], "It was over."], STORIES[0]]
    (tmp_path / "stories.json").write_text(json.dumps(stories))
    command = ["score", str(tiny.path), "--input", str(tmp_path / "stories.json"), "--judge", name]
    judge = LanguageJudge(name, Hardware.detect())

    app([*command, "--json"], standalone_mode=False)
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    app(command, standalone_mode=False)

    assert capsys.readouterr().out.split()[:4] == ["total", "discriminator", "judge", "ending"]
    for line, plain in zip(lines, storyray.score(tiny.path, stories), strict=True):
        (rating,) = judge.rate(plain.context, [plain.ending]).values()
        assert line["judge"] == pytest.approx(rating.coherence, rel=0.05)
        assert (line["total"], plain.judge) == (plain.total, None)


def test_best_of_keeps_the_samples_with_the_highest_totals(with_rewards):
    run = with_rewards(short=SHORT, logged={"function": "never:imported", "weight": 0})
    model = storyray.load(run.path, trust_functions=True)

    chosen = model.generate(CONTEXTS, best_of=6, count=2, seed=3)

    for kept, drawn in zip(
        chosen, model.generate(CONTEXTS, count=6, temperature=0.7, seed=3), strict=True
    ):
        stories = [[*drawn.context, ending.text] for ending in drawn.endings]
        totals = {
            score.ending: score.total + 30 * functions.brevity([score.ending])[0]
            for score in storyray.score(run.path, stories, ["rewards={short: null, logged: null}"])
        }
        best = sorted(totals, key=totals.get, reverse=True)[:2]
        assert [ending.text for ending in kept.endings] == best
        assert [e.total for e in kept.endings] == pytest.approx([*map(totals.get, best)], abs=1e-4)


def test_an_export_chooses_as_its_run_does(tiny, tmp_path, capsys):
    for folder in (tiny.path, storyray.export(tiny.path, tmp_path / "export")):
        app(
            ["generate", str(folder), "Mia ran.", "--best-of", "4", "--json"], standalone_mode=False
        )

    from_run, from_export = map(json.loads, capsys.readouterr().out.splitlines())

    assert from_run == from_export
    assert [ending["total"] - ending["score"] for ending in from_run["endings"]] == [0]


def test_a_function_runs_only_if_the_user_trained_with_it_and_never_from_a_strangers_folder(
    with_rewards, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(checks, "check_roles_fit", lambda settings: None)
    run, marker = with_rewards(it={"function": "taste:score"}), tmp_path / "imported"
    (run.path / "taste.py").write_text(f"open({str(marker)!r}, 'w')\nscore = lambda texts: [9]")

    def train_in(name, score):
        (folder := tmp_path / name).mkdir()
        (folder / "taste.py").write_text(f"score = lambda texts: [{score}] * len(texts)")
        monkeypatch.chdir(folder)
        checks.check_run(run.settings, tmp_path / "new", address=None)

    def scored(**options):
        return next(storyray.score(run.path, STORIES[:1], **options)).rewards["it"]

    monkeypatch.chdir(run.path)
    with pytest.raises(StoryrayError, match=r"taste:score.*--trust-functions"):
        storyray.score(run.path, STORIES, ["rewards.it.weight=2"])
    with pytest.raises(StoryrayError, match=r"taste:score.*--trust-functions"):
        storyray.generate(run.path, CONTEXTS, best_of=2)

    train_in("first", 1)
    monkeypatch.chdir(run.path)
    assert scored() == 1

    train_in("second", 2)
    assert scored() == 2
    monkeypatch.chdir(run.path)
    with pytest.raises(StoryrayError, match="several folders"):
        scored()

    assert not marker.exists()
    assert scored(trust_functions=True) == 9


def test_a_run_with_no_discriminator_yet_is_scored_only_if_that_has_no_weight(with_rewards):
    run = with_rewards()
    run.models.discriminator_file("mle").unlink()
    alone = ["rewards.discriminator.weight=0", f"rewards.short={SHORT}"]

    with pytest.raises(StoryrayError, match="no discriminator yet"):
        storyray.score(run.path, STORIES, stage="mle")
    (score,) = storyray.score(run.path, STORIES[:1], alone, stage="mle")

    assert (score.discriminator, score.total) == (None, 30 * score.rewards["short"])


def test_what_cannot_be_scored_is_refused(tiny, tmp_path):
    (tmp_path / "cloze.csv").write_text("context,ending1,ending2\nMia ran.,She won.,She lost.")
    for arguments, message in (
        ([tmp_path / "cloze.csv"], "Story Cloze item"),
        ([["Mia ran."]], "needs a context"),
        ([STORIES, ["seed=1"]], "only the rewards"),
    ):
        with pytest.raises(StoryrayError, match=message):
            list(storyray.score(tiny.path, *arguments))
