"""Exports a tuned generator as a folder that `transformers` loads, and decodes as storyray does."""

import copy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from safetensors import SafetensorError
from tokenizers import processors

from storyray.config.section import without_folders
from storyray.data.tokenizer import Tokenizer
from storyray.models.generator import Generator
from storyray.models.huggingface.generator import SpecialTokens, Transformer
from storyray.models.huggingface.loading import quietly


def save_for_transformers(
    generator: Generator, tokenizer: Tokenizer, length: int, folder: Path
) -> dict[str, Any]:
    """Saves the model and its tokenizer. Returns the notes with which storyray loads them."""
    assert isinstance(generator, Transformer)
    with quietly():
        try:
            plain_model(generator, length).save_pretrained(folder)
        except SafetensorError as error:  # which is how it reports a full disk
            raise OSError(str(error)) from None
        _tokenizer_with_bos(tokenizer, generator.special_tokens).save_pretrained(folder)
    origin = replace(generator.origin, name=without_folders(generator.origin.name))
    return {"notation": asdict(generator.special_tokens), "origin": asdict(origin)}


def plain_model(generator: Transformer, length: int) -> Any:
    """Returns a copy of the model with LoRA merged in, whose `generate` writes one ending."""
    model, special_tokens = copy.deepcopy(generator.model), generator.special_tokens
    bos, eos = special_tokens.opening, special_tokens.closing
    model.config._attn_implementation = "eager"
    for name, module in reversed(list(model.named_modules())):  # experts nest their adapters
        if hasattr(module, "base_layer"):
            module.merge()
            model.set_submodule(name, module.base_layer)
    vars(model).pop("peft_config", None)
    for config in (model.config, model.config.get_text_config()):
        config.bos_token_id, config.eos_token_id = bos, eos
    rows = len(model.get_output_embeddings().weight)
    suppressed = (*special_tokens.unwritten, *range(special_tokens.vocabulary, rows))
    model.generation_config = transformers.GenerationConfig(
        do_sample=False,
        min_new_tokens=1,  # after a sentence, the likeliest token is EOS
        max_new_tokens=length,
        bos_token_id=bos,
        eos_token_id=eos,
        pad_token_id=eos,
        suppress_tokens=[token for token in suppressed if token != eos and token < rows] or None,
    )
    return model


def _tokenizer_with_bos(tokenizer: Tokenizer, special_tokens: SpecialTokens) -> Any:
    backend = tokenizers.Tokenizer.from_str(tokenizer.serialized)
    bos, eos = map(backend.id_to_token, (special_tokens.opening, special_tokens.closing))
    backend.post_processor = processors.TemplateProcessing(
        single=[bos, "$A"], special_tokens=[(bos, special_tokens.opening)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=bos,
        eos_token=eos,
        pad_token=eos,
        padding_side="left",
        split_special_tokens=True,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )
