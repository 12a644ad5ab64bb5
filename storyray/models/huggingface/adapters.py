"""Prepares a pretrained generator for LoRA or full fine-tuning, and restores it from a run."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from storyray.data.tokenizer import Tokenizer
from storyray.data.tokens import END, FIRST_WORD, PAD, START, UNKNOWN
from storyray.errors import StoryrayError
from storyray.models.huggingface import loading
from storyray.models.huggingface.generator import BaseModelRef, SpecialTokens, Transformer
from storyray.models.huggingface.loading import CAUSAL, load_model
from storyray.models.huggingface.tokenizer import find_special_tokens
from storyray.models.policy import Policy
from storyray.models.weights import assign, trainable, weights_digest
from storyray.storage import StoragePath

log = logging.getLogger(__name__)

_LORA_SCALE = 2
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def new_transformer(name: str, lora_rank: int | None, tokenizer: Tokenizer) -> Transformer:
    model = load_model(name, CAUSAL)
    digest = weights_digest(model.parameters()).hex()
    origin = BaseModelRef(name, loading.cached_revision(name), digest, lora_rank)
    model = make_trainable(model, lora_rank)
    generator = Transformer(model, find_special_tokens(name, model, tokenizer), origin)
    if not generator.uses_kv_cache:
        log.warning(
            f"The KV cache of {name} cannot be forked, so each token re-reads its whole story. "
            "That is exact, and many times slower."
        )
    return generator


def as_policy(generator: Transformer) -> Policy:
    """Bans special tokens and empty endings, but no BPE spelling: the discriminator reads text."""
    banned = torch.zeros(len(generator.suppressed), FIRST_WORD)
    banned[:, [PAD, START, UNKNOWN]] = 1
    banned[[START, END], END] = 1
    return Policy(generator, banned)


def make_trainable(model: Any, lora_rank: int | None) -> Any:
    """Adds LoRA adapters to the model or, with no rank, unfreezes all of it."""
    if lora_rank is None:
        return model.requires_grad_(True)
    import peft  # which takes seconds

    config = peft.LoraConfig(
        r=lora_rank,
        lora_alpha=_LORA_SCALE * lora_rank,
        target_modules="all-linear",
        exclude_modules=_unadaptable(model) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    try:
        return peft.inject_adapter_in_model(config, model).eval()
    except ValueError as error:
        raise StoryrayError(
            f"This model takes no LoRA: {error} Set generator.lora_rank=null."
        ) from None


def _unadaptable(model: Any) -> list[str]:
    """Returns the linear layers that LoRA cannot wrap: routers, which also return their choice of
    experts, and the layers whose weights a Mamba block reads directly."""
    direct = ("out_proj", "dt_proj") if model.config.model_type in _MAMBAS else ()
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and (name.endswith(direct) or type(module).__name__.endswith("Router"))
    ]


def transformer_notes(generator: Transformer) -> dict[str, Any]:
    """Returns the JSON that `stored_transformer` needs beside the trained weights."""
    return {
        "notation": asdict(generator.special_tokens),
        "origin": asdict(generator.origin),
        "config": loading.serialize_config(generator.model),
    }


def stored_transformer(
    notes: Mapping[str, Any], tensors: Mapping[str, Tensor], folder: StoragePath
) -> Transformer:
    """Restores a trained generator. With no `tensors`, `folder` is an export with the weights."""
    origin, special_tokens = BaseModelRef(**notes["origin"]), SpecialTokens(**notes["notation"])
    if not tensors:
        model = make_trainable(load_model(str(folder), CAUSAL), None)
        return Transformer(model, special_tokens, replace(origin, lora_rank=None))
    model = _load_base(origin) if origin.lora_rank else loading.blank_model(notes["config"], CAUSAL)
    values = {name.removeprefix("model."): value for name, value in tensors.items()}
    assign(trainable(make_trainable(model, origin.lora_rank)), values)
    return Transformer(model, special_tokens, origin)


def untuned_transformer(notes: Mapping[str, Any]) -> Transformer:
    origin = replace(BaseModelRef(**notes["origin"]), lora_rank=None)
    return Transformer(_load_base(origin), SpecialTokens(**notes["notation"]), origin)


def _load_base(origin: BaseModelRef) -> Any:
    try:
        model = load_model(origin.name, CAUSAL, origin.revision)
    except StoryrayError as error:
        raise StoryrayError(f"{error}\nThe run needs the model that it was tuned from.") from None
    if weights_digest(model.parameters()).hex() != origin.digest:
        raise StoryrayError(
            f"{origin.name} has other weights than when this run was tuned from it. Put those back."
        )
    return model
