"""Tiny random Hugging Face models: as toy generators, and saved as the Hub's are."""

import pytest
import torch
import transformers
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer

from storyray.data.sample import sample_stories
from storyray.data.tokens import FIRST_WORD
from storyray.models.huggingface.adapters import make_trainable
from storyray.models.huggingface.generator import BaseModelRef, SpecialTokens, Transformer

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
_MAKERS = {
    "bert": transformers.AutoModel,
    "distilbert": transformers.AutoModelForSequenceClassification,
}


def make_model(kind, vocabulary, seed=0, spread=0.25, **changes):
    """A change to `...` leaves that size out."""
    torch.manual_seed(seed)
    sizes = SIZES | {"vocab_size": vocabulary, "intermediate_size": 16, "hidden_dim": 16}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    if kind in ("llama", "mistral", "granite", "gemma2"):
        sizes |= {"num_key_value_heads": 2, "head_dim": 4}
    sizes = {key: value for key, value in (sizes | changes).items() if value is not ...}
    config = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=spread)
    maker = transformers.AutoModel if config.is_encoder_decoder else None
    maker = maker or _MAKERS.get(kind, transformers.AutoModelForCausalLM)
    return maker.from_config(config, attn_implementation="eager").eval()


def make_generator(kind, vocabulary, seed=0, lora_rank=None, **changes):
    """Returns a tiny generator whose BOS and EOS tokens come after its words."""
    words = vocabulary - FIRST_WORD
    model = make_trainable(make_model(kind, words + 2, seed, **changes), lora_rank)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # which begins as zeros, and would hide a mistake
            parameter.data.normal_(std=0.1)
    return Transformer(
        model, SpecialTokens(words, words, words + 1, []), BaseModelRef(kind, None, "", lora_rank)
    )


def save_model(folder, kind, seed=0, **changes):
    texts = [sentence for story in sample_stories(50) for sentence in story.sentences]
    if kind in _MAKERS:
        backend = BertWordPieceTokenizer()
        backend.train_from_iterator(texts, 300, show_progress=False)
        backend = BertWordPieceTokenizer(backend.get_vocab())  # which now adds [CLS] and [SEP]
        marks = {"pad_token": "[PAD]", "model_input_names": ["input_ids", "attention_mask"]}
    else:
        backend = ByteLevelBPETokenizer()
        backend.train_from_iterator(texts, 400, special_tokens=["<s>"], show_progress=False)
        marks = {"bos_token": "<s>", "eos_token": "<s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, **marks)
    tokenizer.save_pretrained(folder)
    model = make_model(kind, len(tokenizer), seed, **changes)
    model.save_pretrained(folder)
    return tokenizer, model


def assert_judged_exactly(judge, context, endings):
    """Compares each of the judge's scores with one plain pass of `transformers`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(judge.name)

    def log_probs(before, text):
        first, whole = (
            tokenizer.encode(each, split_special_tokens=True) for each in (before, before + text)
        )
        tokens = torch.tensor([0, *whole], device=judge._model.device)
        steps = judge._model(tokens[None], use_cache=False).logits[0, :-1].log_softmax(1)
        return steps.gather(1, tokens[1:, None])[len(first) :]

    ratings = judge.rate(context, endings)
    for ending in endings:
        given, alone = log_probs(" ".join(context), f" {ending}"), log_probs("", ending)
        assert ratings[ending].fluency == pytest.approx(float(alone.mean()), abs=1e-3)
        assert ratings[ending].relevance == pytest.approx(
            float(given.sum() - alone.sum()), abs=1e-2
        )
