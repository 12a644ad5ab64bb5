"""Making a pretrained generator ready to tune, in full or with LoRA, and storing what it learns."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from storyray.data.tokenizer import Tokenizer, pretrained_bans
from storyray.errors import StoryrayError
from storyray.models.huggingface.generator import BaseModelRef, SpecialTokens, Transformer
from storyray.models.huggingface.loading import (
    CAUSAL,
    blank_model,
    cached_revision,
    load_model,
    serialize_config,
)
from storyray.models.huggingface.tokenizer import find_special_tokens
from storyray.models.policy import Policy
from storyray.models.weights import assign, trainable, weights_digest
from storyray.storage import StoragePath

log = logging.getLogger(__name__)

_LORA_SCALE = 2
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def new_transformer(name: str, lora_rank: int | None, tokenizer: Tokenizer) -> Transformer:
    model = load_model(name, CAUSAL)
    origin = BaseModelRef(
        name, cached_revision(name), weights_digest(model.parameters()).hex(), lora_rank
    )
    generator = Transformer(
        make_trainable(model, lora_rank), find_special_tokens(name, model, tokenizer), origin
    )
    if not generator.forks:
        log.warning(
            f"The cache of {name} cannot be forked, so each token re-reads its whole story. That "
            "is exact, and many times slower."
        )
    return generator


def as_policy(generator: Transformer) -> Policy:
    return Policy(generator, pretrained_bans(len(generator.unwritten)))


def make_trainable(model: Any, lora_rank: int | None) -> Any:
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
    """Linear layers that are not called as such: routers that return their choice of experts too,
    and the layers whose weights a Mamba block reads directly."""
    direct = ("out_proj", "dt_proj") if model.config.model_type in _MAMBAS else ()
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and (name.endswith(direct) or type(module).__name__.endswith("Router"))
    ]


def transformer_notes(generator: Transformer) -> dict[str, Any]:
    """With what it has learned, all that `stored_transformer` needs."""
    return {
        "notation": asdict(generator.special_tokens),
        "origin": asdict(generator.origin),
        "config": serialize_config(generator.model),
    }


def stored_transformer(
    notes: Mapping[str, Any], tensors: Mapping[str, Tensor], folder: StoragePath
) -> Transformer:
    """With no `tensors`, the weights are those that an export keeps for `transformers`."""
    origin, special_tokens = BaseModelRef(**notes["origin"]), SpecialTokens(**notes["notation"])
    if not tensors:
        model = make_trainable(load_model(str(folder), CAUSAL), None)
        return Transformer(model, special_tokens, replace(origin, lora_rank=None))
    model = blank_model(notes["config"], CAUSAL) if origin.lora_rank is None else _base(origin)
    values = {name.removeprefix("model."): value for name, value in tensors.items()}
    assign(trainable(make_trainable(model, origin.lora_rank)), values)
    return Transformer(model, special_tokens, origin)


def untuned_transformer(notes: Mapping[str, Any]) -> Transformer:
    origin = replace(BaseModelRef(**notes["origin"]), lora_rank=None)
    return Transformer(_base(origin), SpecialTokens(**notes["notation"]), origin)


def _base(origin: BaseModelRef) -> Any:
    try:
        model = load_model(origin.name, CAUSAL, origin.revision)
    except StoryrayError as error:
        raise StoryrayError(f"{error}\nThe run needs the model that it was tuned from.") from None
    if weights_digest(model.parameters()).hex() != origin.digest:
        raise StoryrayError(
            f"{origin.name} has other weights than when this run was tuned from it. Put those back."
        )
    return model
