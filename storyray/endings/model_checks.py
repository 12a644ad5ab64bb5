"""Checks that a run's pretrained models can be used, before Ray starts or anything is written."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from storyray.data.tokens import END, FIRST_WORD, START
from storyray.endings.settings import EndingSettings
from storyray.errors import StoryrayError
from storyray.models.discriminators.encoder import EncoderDiscriminator
from storyray.models.discriminators.text import TextDiscriminator
from storyray.models.hardware import Hardware
from storyray.models.huggingface.adapters import as_policy, make_trainable
from storyray.models.huggingface.generator import BaseModelRef, SpecialTokens, Transformer
from storyray.models.huggingface.loading import (
    CAUSAL,
    blank_model,
    load_config,
    load_model,
    max_positions,
    quietly,
    serialize_config,
)
from storyray.models.huggingface.tokenizer import find_special_tokens, load_pretrained_tokenizer
from storyray.models.inference import Sampler, Scorer
from storyray.models.policy import Sampling

_MINIATURE_LAYERS, _MINIATURE_WIDTH = 2, 64
_CONTEXTS = [[START, FIRST_WORD + 5, FIRST_WORD + 6, END]]
_ENDINGS = [[FIRST_WORD + 7, END]]
_MODEL_ERRORS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def check_models(settings: EndingSettings, skip: Collection[str] = ()) -> None:
    """Raises StoryrayError if the generator or the encoder that `settings` name cannot be used.

    The generator's weights are downloaded but not read, so a large one is as quick as a small one.
    """
    hardware = Hardware.detect("cpu", _precision(settings))
    with torch.random.fork_rng(devices=[]), quietly():
        for name, check in (
            (settings.generator.pretrained, _check_generator),
            (settings.discriminator.encoder, _check_encoder),
        ):
            try:
                if name is not None and name not in skip:
                    check(name, settings, hardware)
            except _MODEL_ERRORS as error:
                cures = ["Choose another model"]
                cures += ["try precision=float32"] * (hardware.dtype != torch.float32)
                if check is _check_generator and settings.generator.lora_rank:
                    cures.append("try generator.lora_rank=null")
                raise StoryrayError(
                    f"{name} fails when it is tried out ({type(error).__name__}: {error}). "
                    f"{', or '.join(cures)}."
                ) from None


def require_reach(settings: EndingSettings, reach: int) -> None:
    """Refuses a context and an ending that together pass the `reach` of the generator."""
    ending = settings.data.max_ending_tokens or 2  # 2 is the shortest fitted length
    if settings.data.max_context_tokens + ending >= reach:
        raise StoryrayError(
            f"{settings.generator.pretrained} reads at most {reach} tokens, of a context and its "
            f"ending together. Set data.max_context_tokens below {reach - ending}."
        )


def _precision(settings: EndingSettings) -> str:
    """Resolves `auto`, for this machine or for the GPUs that the run asks for."""
    roles = settings.resources.trainers, settings.resources.samplers, settings.resources.scorers
    fast_in_bfloat16 = any(role.gpus for role in roles) or Hardware.detect().dtype == torch.bfloat16
    return "bfloat16" if settings.precision == "auto" and fast_in_bfloat16 else settings.precision


def _check_generator(name: str, settings: EndingSettings, hardware: Hardware) -> None:
    require_reach(settings, max_positions(load_config(name, CAUSAL)))
    meta_model, rank = load_model(name, CAUSAL, device="meta"), settings.generator.lora_rank
    find_special_tokens(name, meta_model, load_pretrained_tokenizer(name))
    model = make_trainable(_miniature(meta_model), rank)
    special_tokens = SpecialTokens(_MINIATURE_WIDTH, 1, 1, [])
    policy = as_policy(Transformer(model, special_tokens, BaseModelRef(name, None, "", rank)))
    contexts = torch.tensor(_CONTEXTS)
    with hardware.autocast():
        loss = policy(contexts, torch.tensor(_ENDINGS)).sum()
    loss.backward()
    Sampler(policy, hardware).sample(contexts, torch.arange(1), 0, 2, Sampling())


def _check_encoder(name: str, settings: EndingSettings, hardware: Hardware) -> None:
    encoder = EncoderDiscriminator.new(name, dropout=0, tuned=False)
    scorer = Scorer(TextDiscriminator(encoder, encoder.tokenizer, encoder.tokenizer), hardware)
    scorer.scores(torch.tensor(_CONTEXTS), torch.tensor([_ENDINGS]))


def _miniature(meta_model: Any) -> Any:
    """Builds a model's first layers with random weights, few tokens and narrow MLPs.

    The miniature runs the same code as the whole model, in a fraction of its memory.
    """
    with torch.device("meta"):
        model = blank_model(_narrow_config(serialize_config(meta_model)), CAUSAL)
    depth = model.config.get_text_config().num_hidden_layers
    stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    for layers in [module for module in stacks if len(module) == depth][:1]:
        del layers[_MINIATURE_LAYERS:]
    model.to_empty(device="cpu").init_weights()
    return model


def _narrow_config(config: dict[str, Any]) -> dict[str, Any]:
    narrow = {
        key: min(value, _MINIATURE_WIDTH) if key != "pad_token_id" else min(value, 1)
        for key, value in config.items()
        if isinstance(value, int)
        and key.startswith(("vocab_size", "pad_token_id", "intermediate_size", "moe_intermediate"))
    }
    nested = {key: _narrow_config(part) for key, part in config.items() if isinstance(part, dict)}
    return config | nested | narrow
