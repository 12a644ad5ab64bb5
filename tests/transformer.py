"""Tiny random Hugging Face models: as toy generators, and saved as the Hub's are."""

import torch
import transformers
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer
from torch.testing import assert_close

from storyray.data.sample import sample_stories
from storyray.data.tokens import FIRST_WORD
from storyray.models.huggingface.adapters import make_trainable
from storyray.models.huggingface.generator import BaseModelRef, SpecialTokens, Transformer
from storyray.models.huggingface.loading import CAUSAL, load_model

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


def assert_read_exactly(reader, context, endings, tolerance=1e-3):
    """Compares the reader's log-probabilities with a plain pass of `transformers` for each."""
    plain = load_model(reader.name, CAUSAL)
    story, rows = reader.encode_context(context), list(map(reader.encode_ending, endings))
    for row, found in zip(rows, reader.log_probs(story, rows), strict=True):
        logits = plain(torch.tensor([story + row]), use_cache=False).logits[0, len(story) - 1 : -1]
        assert_close(found, logits.log_softmax(1)[range(len(row)), row], atol=tolerance, rtol=0)
