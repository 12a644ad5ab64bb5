import json
import pickle
import shutil

import pytest
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from storyray import StoryrayError
from storyray.data.corpus import Corpus
from storyray.data.sample import sample_stories
from storyray.data.tokenizer import PretrainedTokenizer, read_tokenizer
from storyray.data.tokens import END, FIRST_WORD
from storyray.models.huggingface.adapters import new_transformer
from storyray.models.huggingface.export import plain_model
from storyray.models.huggingface.loading import CAUSAL, CLASSIFIER, load_model, load_tokenizer
from storyray.models.huggingface.tokenizer import load_pretrained_tokenizer
from tests.transformer import save_model

SENTENCES = ["Mia had lost her cat.", '"Come home," she said.', "Then it came."]


def test_a_models_own_code_is_never_run(hub, tmp_path):
    folder = shutil.copytree(hub / "gpt2", tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", CAUSAL: "own.Model"}}
    (folder / "config.json").write_text(json.dumps(own))

    with pytest.raises(StoryrayError, match="its own code, which storyray never runs"):
        load_model(str(folder), CAUSAL)
    assert not (tmp_path / "ran").exists()


def test_pickled_weights_and_missing_ones_are_refused(hub, tmp_path):
    folder = shutil.copytree(hub / "gpt2", tmp_path / "model")
    torch.save(load_model(str(folder), CAUSAL).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()

    with pytest.raises(StoryrayError, match=r"Cannot load.*safetensors"):
        load_model(str(folder), CAUSAL)
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(StoryrayError, match="it is an adapter"):
        load_model(str(folder), CAUSAL)
    with pytest.raises(StoryrayError, match="random weights for classifier"):
        load_model(str(hub / "bert"), CLASSIFIER)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors.index.json"])
def test_no_file_can_point_at_a_pickle(hub, tmp_path, file):
    folder = shutil.copytree(hub / "gpt2", tmp_path / "model")
    weights = load_model(str(folder), CAUSAL).state_dict()
    torch.save(weights, folder / "adapter_model.bin")
    (folder / "model.safetensors").unlink()
    pointers = {
        "config.json": json.loads((folder / "config.json").read_text())
        | {"transformers_weights": "adapter_model.bin"},
        "model.safetensors.index.json": {
            "metadata": {},
            "weight_map": dict.fromkeys(weights, "adapter_model.bin"),
        },
    }
    (folder / file).write_text(json.dumps(pointers[file]))

    with pytest.raises(StoryrayError, match=r"adapter_model\.bin, which is not safetensors"):
        load_model(str(folder), CAUSAL)


def test_sharded_weights_load(hub, tmp_path):
    whole = load_model(str(hub / "gpt2"), CAUSAL)
    whole.save_pretrained(tmp_path, max_shard_size="20KB")

    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    torch.testing.assert_close(load_model(str(tmp_path), CAUSAL).state_dict(), whole.state_dict())


def sentencepiece_like(folder, style):
    """A word's start is marked as Llama 2 did, as later models do, or as Gemma does."""
    backend = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    texts = [*SENTENCES, "It is. So", *next(sample_stories(1)).sentences]
    trainer = trainers.BpeTrainer(vocab_size=90, special_tokens=["<0x20>"], show_progress=False)
    backend.train_from_iterator(texts, trainer)
    if style != "metaspace":
        marks = [normalizers.Prepend("▁")] * (style == "legacy") + [normalizers.Replace(" ", "▁")]
        backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(marks), None
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("style", ["bytes", "metaspace", "legacy", "gemma"])
def test_sentences_are_encoded_as_they_are_in_running_text(hub, tmp_path, style):
    folder = hub / "gpt2" if style == "bytes" else sentencepiece_like(tmp_path, style)
    tokenizer, original = load_pretrained_tokenizer(str(folder)), load_tokenizer(str(folder))

    each = tokenizer.encode(SENTENCES)

    whole = original.encode(" ".join(["So", *SENTENCES]))[len(original.encode("So")) :]
    assert [token - FIRST_WORD for tokens in each for token in tokens[:-1]] == whole
    assert list(map(tokenizer.decode, each)) == SENTENCES


def test_a_marker_in_a_story_is_text_and_cannot_be_written(tmp_path):
    """One is not flagged as special, like Qwen's, and one has no embedding, like Gemma 3's."""
    original, _ = save_model(tmp_path, "gpt2", vocab_size=401)
    original.add_tokens(["<think>"])
    original.add_tokens(["<image>"], special_tokens=True)
    original.save_pretrained(tmp_path)
    name, text = str(tmp_path), "She typed <s>, <think> and <image> and left."
    tokenizer = load_pretrained_tokenizer(name)
    generator = new_transformer(name, None, tokenizer)
    _, bias = generator.output_layer

    for copy in (
        tokenizer,
        pickle.loads(pickle.dumps(tokenizer)),
        read_tokenizer(tokenizer.serialized),
    ):
        (tokens,) = copy.encode([text])
        assert copy.decode(tokens) == text
        assert not bias[tokens].any()
    unwritten = torch.tensor(original.convert_tokens_to_ids(["<s>", "Ċ", "<think>", "<image>"]))
    assert len(original) == 402
    assert (bias[FIRST_WORD + unwritten] < -1000).all()
    assert 400 in plain_model(generator, 5).generation_config.suppress_tokens


def test_a_vocabulary_beyond_16_bits_keeps_its_ids():
    backend = tokenizers.Tokenizer(models.WordLevel({f"w{n}": n for n in range(70_000)}, "w0"))
    corpus = Corpus.encode([[["w69999"]]], PretrainedTokenizer(backend.to_str()))

    assert corpus.targets(corpus.endings).tolist() == [[69_999 + FIRST_WORD, END]]
