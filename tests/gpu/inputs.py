"""A corpus and pretrained models of realistic shapes, made from random numbers."""

import itertools
import json
import random

import torch
import transformers
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer

from storyray.models.hardware import Hardware
from storyray.rewards.learned import Features, LearnedReward

SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
MINILM_L6 = {
    "vocab_size": 30522,
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
}
TINY = {
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def make_words(count):
    """Made-up words. The bundled sample has too few to fill a real vocabulary."""
    rng = random.Random(0)
    syllables = ["".join(pair) for pair in itertools.product("bdfghklmnprstvwz", "aeiou")]
    return ["".join(rng.choices(syllables, k=rng.randint(2, 4))) for _ in range(count)]


def write_stories(file, words, count):
    """Stories of five sentences. Their words follow Zipf's law, which gives a loss room to fall."""
    rng = random.Random(0)
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))

    def sentence():
        chosen = rng.choices(words, cum_weights=weights, k=rng.randint(5, 9))
        return " ".join(chosen).capitalize() + "."

    stories = ({"sentences": [sentence() for _ in range(5)]} for _ in range(count))
    file.write_text("".join(json.dumps(story) + "\n" for story in stories))


def save_generator(folder, words, shape):
    """Saves a Llama with random weights and its tokenizer. Returns its number of parameters."""
    learner = ByteLevelBPETokenizer()
    learner.train_from_iterator(
        [" ".join(words)], shape["vocab_size"], 1, show_progress=False, special_tokens=["<s>"]
    )
    config = transformers.LlamaConfig(
        **shape, tie_word_embeddings=True, bos_token_id=0, eos_token_id=0
    )
    return _save(
        folder, transformers.LlamaForCausalLM, config, learner, bos_token="<s>", eos_token="<s>"
    )


def save_encoder(folder, words, shape):
    """Saves a BERT with random weights and its tokenizer. Returns its number of parameters."""
    learner = BertWordPieceTokenizer()
    learner.train_from_iterator([*words, "."], shape["vocab_size"], 1, show_progress=False)
    learner = BertWordPieceTokenizer(learner.get_vocab())  # which now adds [CLS] and [SEP]
    config = transformers.BertConfig(**shape)
    return _save(folder, transformers.BertModel, config, learner, pad_token="[PAD]")


def _save(folder, architecture, config, learner, **marks):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=learner._tokenizer, **marks)
    assert len(tokenizer) == config.vocab_size, f"the words gave only {len(tokenizer)} tokens"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    model = architecture(config)
    model.save_pretrained(folder)
    return model.num_parameters()


def save_reward(folder, base):
    """A learned reward with a random head, on the first layer of `base`."""
    features = Features(str(base), [1], Hardware.detect("cpu"))
    weight = torch.randn(features("A story.", ["Its end."]).shape[1])
    folder.mkdir()
    LearnedReward(features, {"weight": weight / 100, "bias": torch.zeros(())}).save(folder)
