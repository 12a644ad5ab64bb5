"""A tuned generator as a folder that plain `transformers` loads, and decodes as storyray does."""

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
    """Returns the notes by which storyray reads the same files."""
    assert isinstance(generator, Transformer)
    with quietly():
        try:
            plain_model(generator, length).save_pretrained(folder)
        except SafetensorError as error:  # its name for a full disk
            raise OSError(str(error)) from None
        _opening_each_text(tokenizer, generator.special_tokens).save_pretrained(folder)
    origin = replace(generator.origin, name=without_folders(generator.origin.name))
    return {"notation": asdict(generator.special_tokens), "origin": asdict(origin)}


def plain_model(generator: Transformer, length: int) -> Any:
    """A copy of its model, with any adapters added into the weights, that writes one ending."""
    model, special_tokens = copy.deepcopy(generator.model), generator.special_tokens
    model.config._attn_implementation = "eager"
    for name, module in reversed(list(model.named_modules())):  # experts nest their adapters
        if hasattr(module, "base_layer"):
            module.merge()
            model.set_submodule(name, module.base_layer)
    vars(model).pop("peft_config", None)
    for config in (model.config, model.config.get_text_config()):
        config.bos_token_id, config.eos_token_id = special_tokens.opening, special_tokens.closing
    rows = len(model.get_output_embeddings().weight)
    unwritten = (*special_tokens.unwritten, *range(special_tokens.vocabulary, rows))
    model.generation_config = transformers.GenerationConfig(
        do_sample=False,
        min_new_tokens=1,  # after a sentence, the likeliest token is the one that closes it
        max_new_tokens=length,
        bos_token_id=special_tokens.opening,
        eos_token_id=special_tokens.closing,
        pad_token_id=special_tokens.closing,
        suppress_tokens=[t for t in unwritten if t != special_tokens.closing and t < rows] or None,
    )
    return model


def _opening_each_text(tokenizer: Tokenizer, special_tokens: SpecialTokens) -> Any:
    backend = tokenizers.Tokenizer.from_str(tokenizer.serialized)
    opening, closing = map(backend.id_to_token, (special_tokens.opening, special_tokens.closing))
    backend.post_processor = processors.TemplateProcessing(
        single=[opening, "$A"], special_tokens=[(opening, special_tokens.opening)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=opening,
        eos_token=closing,
        pad_token=closing,
        padding_side="left",
        split_special_tokens=True,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )
