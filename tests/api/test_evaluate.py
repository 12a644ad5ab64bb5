import csv
import json
import random
import shutil

import pytest

from storyray import StoryrayError, evaluate, generate, report
from storyray.data.sample import sample_stories
from storyray.endings.evaluation.results import Evaluation
from storyray.endings.evaluation.text_metrics import distinct
from storyray.endings.inference import EndingModel
from storyray.endings.run import EndingRun
from tests.command import storyray
from tests.degenerate import WRITERS, spoil
from tests.local import TRAINED, train_locally
from tests.transformer import save_model

STORIES = [story.sentences for story in sample_stories(80, seed=5)]
READING = {"generation", "likelihood", "ratio", "evidence", "combined"}
BLIND = {"stranger", "finality"}
METHODS = READING | BLIND | {"discriminator", "context"}
QUICK = {"stories": 5, "temperatures": []}
NOT_IN_FORMAT_1 = ("coherence", "version")


@pytest.fixture(scope="module")
def run(trained, tmp_path_factory):
    return EndingRun.open(
        shutil.copytree(trained.path, tmp_path_factory.mktemp("evaluated") / "run")
    )


def write_cloze(path, label=lambda answer: answer, swap=False, stories=STORIES):
    """The wrong ending is another story's."""
    rng = random.Random(0)
    with path.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(
            [f"InputSentence{n}" for n in range(1, 5)]
            + ["RandomFifthSentenceQuiz1", "RandomFifthSentenceQuiz2", "AnswerRightEnding"]
        )
        for story, other in zip(stories, stories[1:] + stories[:1], strict=True):
            first = (rng.random() < 0.5) != swap
            endings = [story[-1], other[-1]][:: 1 if first else -1]
            rows.writerow([*story[:-1], *endings, label(1 if first else 2)])
    return path


@pytest.fixture(scope="module")
def figures(run):
    cloze = write_cloze(run.path.parent / "cloze.csv")
    return json.loads(storyray("evaluate", run.path, "--cloze", cloze, "--json").stdout)


def accuracies(figures):
    return {method: each["accuracy"] for method, each in figures["mle"]["cloze"].items()}


@pytest.mark.parametrize("stage", ["mle", "adversarial"])
def test_each_stage_has_the_figures_of_training_and_of_generate(run, figures, stage):
    own, written = figures[stage], generate(run.path, [s[:-1] for s in STORIES], stage=stage)

    assert own["perplexity"] == pytest.approx(run.results[stage]["perplexity"], rel=1e-4)
    assert own["distinct_2"] == distinct([done.endings[0].text for done in written], 2).value
    assert own["cloze"].keys() == METHODS
    assert all(0 <= x["low"] <= x["accuracy"] <= x["high"] <= 1 for x in own["cloze"].values())
    assert [point["temperature"] for point in own["curve"]] == [0, 0.4, 0.6, 0.8, 1]


def test_people_and_differences_stand_beside_the_stages(figures):
    change = figures["differences"]["adversarial"]["perplexity"]

    assert figures["people"]["distinct_1"] == distinct([s[-1] for s in STORIES], 1).value
    assert change["difference"] == pytest.approx(
        figures["adversarial"]["perplexity"] - figures["mle"]["perplexity"]
    )
    assert change["low"] < change["difference"] < change["high"]


def test_a_model_that_has_learned_the_sample_passes_its_cloze_test(figures):
    found = accuracies(figures)
    assert min(found[method] for method in READING) > 0.8
    assert max(found[method] for method in BLIND) < 0.65


def test_no_method_sees_a_label_or_cares_for_the_order_of_candidates(run, figures, tmp_path):
    flipped = write_cloze(tmp_path / "flipped.csv", label=lambda answer: 3 - answer)
    swapped = write_cloze(tmp_path / "swapped.csv", swap=True)

    wrong = accuracies(evaluate(run.path, cloze=flipped, **QUICK))

    assert {method: 1 - each for method, each in wrong.items()} == pytest.approx(
        accuracies(figures)
    )
    assert accuracies(evaluate(run.path, cloze=swapped, **QUICK)) == accuracies(figures)


def test_items_with_no_answers_get_choices(run, figures, tmp_path):
    answers = []
    blank = write_cloze(tmp_path / "blank.csv", label=lambda answer: answers.append(answer))

    choices = evaluate(run.path, cloze=blank, **QUICK)["mle"]["cloze"]["combined"]["choices"]

    right = sum(choice == answer for choice, answer in zip(choices, answers, strict=True))
    assert right / len(answers) == accuracies(figures)["combined"]


def test_cloze_items_that_training_saw_are_counted(run, tmp_path, caplog):
    held_out = run.held_out("test") + run.held_out("validation")
    seen = [s.sentences for s in sample_stories(20) if list(s.sentences) not in held_out][:3]

    evaluate(run.path, cloze=write_cloze(tmp_path / "a.csv", stories=seen + STORIES[:2]), **QUICK)

    assert "3 of the 5 cloze items" in caplog.text


def test_a_judge_and_an_encoder_are_named_and_the_judge_has_a_say(run, tmp_path):
    save_model(tmp_path / "judge", "llama")
    save_model(tmp_path / "encoder", "bert")
    models = {"judge": str(tmp_path / "judge"), "space": str(tmp_path / "encoder")}

    found = evaluate(run.path, stories=30, temperatures=[2], **models)

    assert models.items() <= found["conditions"].items()
    assert "coherence moved by" in found["verdict"]
    searched, sampled = found["mle"]["curve"]
    assert searched["relevance"] == found["mle"]["relevance"] != sampled["relevance"]
    assert searched["coherence"] == found["mle"]["coherence"] != sampled["coherence"]
    assert found["people"]["fluency"] < 0
    assert "coherence_at_equal_length" in found["differences"]["adversarial"]
    assert "coherence at equal length" in report(run.path).read_text("utf-8")


def test_a_judged_evaluation_that_was_saved_without_coherence_is_still_reported(run, hub):
    evaluate(run.path, judge=str(hub / "llama"), **QUICK)
    saved = json.loads(
        run.evaluation_file.read_text(),
        object_hook=lambda part: {k: v for k, v in part.items() if k not in NOT_IN_FORMAT_1},
    )
    run.evaluation_file.write_text(json.dumps(saved))

    page = report(run.path).read_text("utf-8")

    assert "This rests on closeness" in page
    assert "saved without coherence" in page
    assert "relevance" in page
    assert json.loads(run.evaluation_file.read_text()) == saved


@pytest.mark.parametrize("writer", sorted(WRITERS.keys() - {"pad with a name"}))
def test_a_degenerate_writer_is_told_that_it_made_the_endings_worse(run, writer, monkeypatch):
    write, stages = EndingModel.write, []

    def spoil_the_second_stage(model, contexts, sampling=None):
        stages.append(model)
        endings = write(stages[0], contexts := list(contexts), sampling)
        return endings if model is stages[0] else spoil(writer, contexts, endings)

    monkeypatch.setattr(EndingModel, "write", spoil_the_second_stage)

    assert evaluate(run.path, **QUICK)["helped"] == "no"


def test_an_evaluation_saved_with_the_first_closeness_is_rescored_and_keeps_the_rest(run, tmp_path):
    evaluate(run.path, cloze=write_cloze(tmp_path / "cloze.csv"), **QUICK)
    fresh, saved = Evaluation.saved(run), json.loads(run.evaluation_file.read_text())
    del saved["version"]
    saved["stages"]["adversarial"]["scores"]["closeness"]["value"] = 0.99
    run.evaluation_file.write_text(json.dumps(saved))

    assert Evaluation.saved(run) == fresh


def test_seeds_are_pooled_and_set_against_their_control(run, tmp_path):
    second, control, other = (
        train_locally(tmp_path / str(number), *TRAINED, change, source=run).path
        for number, change in enumerate(
            ["seed=1", "adversarial.shuffle_rewards=true", "adversarial.rollouts=3"]
        )
    )

    found = evaluate(run.path, second, control, **QUICK)

    each = [one["perplexity"] for one in found["runs"]]
    assert [one["role"] for one in found["runs"]] == ["adversarial", "adversarial", "control"]
    assert found["adversarial"]["perplexity"] == pytest.approx((each[0] + each[1]) / 2)
    assert found["differences"]["over_control"]["perplexity"]["difference"] == pytest.approx(
        (each[0] + each[1]) / 2 - each[2]
    )
    with pytest.raises(StoryrayError, match=r"they differ in adversarial\.rollouts"):
        evaluate(run.path, other)


def test_a_run_that_has_only_finished_maximum_likelihood_is_measured(run, tmp_path):
    partial = EndingRun.open(shutil.copytree(run.path, tmp_path / "run"))
    shutil.rmtree(partial.path / "models" / "adversarial")
    partial.models.discriminator_file("mle").unlink()

    found = evaluate(partial.path, cloze=write_cloze(tmp_path / "cloze.csv"), **QUICK)

    assert "adversarial" not in found
    assert found["mle"]["cloze"].keys() == METHODS - {"discriminator"}
    assert "has not finished" in found["verdict"]


def test_the_table_opens_with_the_verdict_and_quotes_the_paper_as_the_papers(run, figures):
    cloze = run.path.parent / "cloze.csv"

    lines = storyray("evaluate", run.path, "--cloze", cloze).stdout.splitlines()

    assert lines[0] == figures["verdict"]
    assert any(line.startswith("as published by Li et al.") for line in lines)


def test_what_is_not_a_cloze_file_is_refused(run, tmp_path):
    labels = iter([1, ""] * 40)
    partly = write_cloze(tmp_path / "partly.csv", label=lambda answer: next(labels))

    with pytest.raises(StoryrayError, match="this is a plain story"):
        evaluate(run.path, cloze="sample")
    with pytest.raises(StoryrayError, match="line 3: the answer is missing"):
        evaluate(run.path, cloze=partly)
