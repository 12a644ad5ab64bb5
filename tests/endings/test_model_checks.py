import json
import shutil

import pytest
from transformers import T5Config

from storyray import StoryrayError
from storyray.endings.model_checks import check_models
from storyray.models.huggingface.adapters import make_trainable
from storyray.models.huggingface.text_models import Classifier, EncoderSpace
from storyray.systems.recipes import load_settings
from tests.local import with_pretrained
from tests.transformer import save_model

GENERATOR, ENCODER = SETTINGS = "generator.pretrained", "discriminator.encoder"


def check(*overrides):
    check_models(load_settings("smoke", overrides))


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_usable_models_pass(hub, precision):
    check(*with_pretrained(hub, "llama", lora=True, encoder=True), f"precision={precision}")


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (T5Config().save_pretrained, "encoder-decoder model of the t5 family. Choose a"),
        (lambda f: (f / "adapter_config.json").write_text("{}"), "an adapter.*merge_and_unload"),
        (lambda f: (f / "model.safetensors").unlink(), "has no safetensors weights"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), "Cannot load"),
        (lambda f: edit_config(f, num_hidden_layers=3), "random weights for"),
        (lambda f: edit_config(f, vocab_size=999), "does not have the shape"),
        (lambda f: edit_config(f, num_hidden_layers="two"), "Cannot load.*num_hidden_layers"),
        (shutil.rmtree, "neither a folder nor a model"),
    ],
)
def test_a_folder_that_cannot_be_used_is_refused(hub, tmp_path, setting, damage, message):
    folder = shutil.copytree(hub / ("llama" if setting == GENERATOR else "bert"), tmp_path / "m")
    damage(folder)

    with pytest.raises(StoryrayError, match=message):
        check(f"{setting}={folder}")


@pytest.mark.parametrize(
    ("kind", "use"),
    [
        ("gpt2", lambda name: check(f"{GENERATOR}={name}")),
        ("bert", lambda name: check(f"{ENCODER}={name}")),
        ("bert", lambda name: EncoderSpace(name, "cpu")),
        ("distilbert", lambda name: Classifier(name, "label_0", "cpu")),
    ],
)
def test_an_added_token_with_no_embedding_is_refused(tmp_path, kind, use):
    tokenizer, _ = save_model(tmp_path, kind)
    tokenizer.add_tokens(["zorblax"])
    tokenizer.save_pretrained(tmp_path)

    with pytest.raises(StoryrayError, match=r"no embedding for its token 'zorblax'.*resize_token"):
        use(str(tmp_path))


def test_a_context_past_the_models_reach_is_refused(hub):
    overrides = *with_pretrained(hub, "gpt2"), "data.max_ending_tokens=24"
    check(*overrides, "data.max_context_tokens=999")

    with pytest.raises(StoryrayError, match=r"reads at most 1024 tokens.*below 1000"):
        check(*overrides, "data.max_context_tokens=1000")


def test_only_a_miniature_of_the_generator_is_held_in_memory(tmp_path, monkeypatch):
    _, model = save_model(tmp_path, "llama", num_hidden_layers=8, intermediate_size=8192)
    held = []

    def count(model, rank):
        held.extend(each.numel() for each in model.parameters())
        return make_trainable(model, rank)

    monkeypatch.setattr("storyray.endings.model_checks.make_trainable", count)
    check(f"{GENERATOR}={tmp_path}")

    assert 0 < sum(held) < model.num_parameters() / 100
