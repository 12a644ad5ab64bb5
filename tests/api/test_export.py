import shutil
import subprocess
import sys

import pytest
import transformers

import storyray
from storyray import StoryrayError
from tests import toy
from tests.command import storyray as command
from tests.local import TINY, train_locally


def contexts_of(run):
    return [story[: 1 + place % 4] for place, story in enumerate(run.held_out("test")[:8])]


@pytest.mark.parametrize("kind", toy.KINDS[1:])
def test_plain_transformers_gives_an_exports_endings(pretrained_run, kind, tmp_path):
    run, _ = pretrained_run(kind)
    contexts = [*contexts_of(run), ["She typed <s> and left."]]

    folder = storyray.export(run.path, tmp_path / "model")

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = tokenizer([" ".join(c) for c in contexts], padding=True, return_tensors="pt")
    written = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(**prompts)
    texts = tokenizer.batch_decode(
        written[:, prompts.input_ids.shape[1] :], skip_special_tokens=True
    )
    ours, again = (list(storyray.generate(path, contexts)) for path in (run.path, folder))
    assert [" ".join(text.split()) for text in texts] == [done.endings[0].text for done in ours]
    assert [done.endings[0].text for done in again] == [done.endings[0].text for done in ours]
    assert len(set(texts)) > 1
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert {file.suffix for file in files} == {".json", ".md", ".safetensors", ".yaml"}


def test_an_export_names_no_folder_even_when_made_beside_its_models(
    pretrained_run, hub, tmp_path, monkeypatch
):
    run = shutil.copytree(pretrained_run("llama with lora")[0].path, tmp_path / "run")
    helpers = {"judge": str(hub / "gpt2"), "space": str(hub / "bert")}
    storyray.evaluate(run, stories=2, temperatures=[], **helpers)
    monkeypatch.chdir(hub)

    folder = storyray.export(run, tmp_path / "model")

    files = [file for file in folder.rglob("*") if file.is_file()]
    assert not [file.name for file in files if str(hub).encode() in file.read_bytes()]
    assert "pretrained: llama\n" in (folder / "settings.yaml").read_text()
    assert "The judge is gpt2," in (folder / "README.md").read_text()


def test_an_lstm_export_needs_neither_its_run_nor_transformers_nor_ray(trained, tmp_path):
    run = shutil.copytree(trained.path, tmp_path / "run")
    context = " ".join(trained.held_out("test")[0][:-1])
    command("export", run, tmp_path / "model", "--stage", "mle")
    shutil.rmtree(run)
    lines = (
        "import sys; sys.modules.update(transformers=None, peft=None, ray=None)",
        "import storyray",
        "writer = storyray.load(sys.argv[1])",
        "print(writer.finish(sys.argv[2]))",
    )

    printed = subprocess.check_output(
        [sys.executable, "-c", "\n".join(lines), tmp_path / "model", context], text=True
    )

    assert printed.strip() == storyray.load(trained.path, "mle").finish(context)


def test_the_card_has_the_settings_and_the_last_evaluation(trained, tmp_path):
    run = shutil.copytree(trained.path, tmp_path / "run <b>")
    before = (storyray.export(run, tmp_path / "before") / "README.md").read_text()
    found = storyray.evaluate(run, stories=5, temperatures=[])

    card = (storyray.export(run, tmp_path / "after") / "README.md").read_text()

    assert "had not been evaluated" in before
    assert f"| {trained.results['mle']['perplexity']:.2f} |" in before
    assert found["verdict"] in card
    assert f"{found['adversarial']['distinct_2']:.3f}" in card
    assert "      steps: 300\n" in card
    assert "<b>" not in card


def test_a_narrative_export_tells_the_same_stories(tiny_narrative_run, tmp_path):
    folder = storyray.export(tiny_narrative_run.path, tmp_path / "agent")

    assert storyray.narrate(folder, 3) == storyray.narrate(tiny_narrative_run.path, 3)
    assert "holds those stories' text" in (folder / "README.md").read_text()


def test_an_export_overwrites_nothing_and_is_not_taken_for_a_run(tiny, tmp_path):
    folder = storyray.export(tiny.path, tmp_path / "model")

    with pytest.raises(StoryrayError, match="is not empty"):
        storyray.export(tiny.path, folder)
    with pytest.raises(StoryrayError, match="is no stage"):
        storyray.export(tiny.path, tmp_path / "other", stage="best")
    for use in (storyray.evaluate, lambda path: train_locally(path, *TINY)):
        with pytest.raises(StoryrayError, match="is an export"):
            use(folder)
    assert list(tmp_path.iterdir()) == [folder]


def test_five_endings_come_ranked_by_the_discriminator(pretrained_run, kind):
    run, _ = pretrained_run(kind)
    narrative_run, context = storyray.load(run.path), run.held_out("test")[0][:-1]

    for options in ({}, {"temperature": 1.0}):
        (done,) = narrative_run.generate([context], count=5, **options)

        scores = [ending.score for ending in done.endings]
        assert scores == sorted(scores, reverse=True)
        assert len(scores) == 5 > 1 + scores.count(scores[0])
        assert narrative_run.finish(context, count=5, **options) == done.endings[0].text


def test_the_untuned_model_is_a_column_of_the_table_and_of_the_report(
    pretrained_run, tiny, tmp_path
):
    run = shutil.copytree(pretrained_run("llama with lora")[0].path, tmp_path / "run")

    found = storyray.evaluate(run, untuned=True, stories=3, temperatures=[])

    assert found["untuned"]["perplexity"] != found["mle"]["perplexity"]
    assert "untuned" in storyray.report(run).read_text()
    with pytest.raises(StoryrayError, match="has no untuned model"):
        storyray.evaluate(tiny.path, untuned=True)
