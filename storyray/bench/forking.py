"""`storyray bench rollouts`, for a pretrained generator: against `transformers`' `generate`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from storyray.bench.memory import PeakMemory
from storyray.bench.timing import conditions, contexts_in_turn, ratio, spreads, time_in_turn
from storyray.data.tokens import END, FIRST_WORD, is_word
from storyray.models.branches import distinct_prefixes
from storyray.models.hardware import Hardware
from storyray.models.huggingface.export import plain_model
from storyray.models.huggingface.generator import Transformer
from storyray.models.inference import Sampler
from storyray.models.policy import Policy, Sampling
from storyray.models.randomness import example_keys

CONTEXTS, ROLLOUTS, LENGTH = 8, 4, 22


def bench_forking(
    policy: Policy, stored: Tensor, repeats: int, hardware: Hardware
) -> dict[str, Any]:
    """Times M = 4 completions of every prefix of an ending to each of 8 contexts, unscored.

    Both sides have the same precision. Ours also draws the endings.
    """
    compare = partial(_compare, policy, stored, repeats)
    figures, float32 = compare(hardware, count_memory=True), replace(hardware, dtype=torch.float32)
    exact = figures if hardware == float32 else compare(float32, count_memory=False)
    return {"speedup": figures["speedup"], "speedup_float32": exact["speedup"], **figures}


def _compare(
    policy: Policy, stored: Tensor, repeats: int, hardware: Hardware, count_memory: bool
) -> dict[str, Any]:
    generator, sampler = policy.generator, Sampler(policy, hardware)
    assert isinstance(generator, Transformer)
    model = plain_model(generator, LENGTH).to(hardware.device, hardware.dtype)
    model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
    sampler.sample(stored[:1], example_keys(1, "bench"), 0, 1, Sampling())  # lays out its weights
    grown: dict[int, Tensor] = {}
    peaks: dict[str, float] = {}
    lengths: list[Tensor] = []

    contexts = partial(contexts_in_turn, stored, CONTEXTS)

    def ours(turn: int) -> None:
        rng_keys = example_keys(CONTEXTS, "bench", turn)
        grown[turn] = (
            sampler.sample(contexts(turn), rng_keys, ROLLOUTS, LENGTH, Sampling())
            .tokens.cpu()
            .long()
        )

    def baseline(turn: int) -> None:
        lengths.append(generate_rollouts(model, contexts(turn), grown[turn][:, 0], ROLLOUTS))

    def matmuls(turn: int) -> None:
        _multiply(model, int(is_word(contexts(turn)).sum()), distinct_prefixes(grown[turn]))

    def weighed(name: str, side: Callable[[int], None]) -> Callable[[int], None]:
        """On the turn that warms up, since counting is slow."""

        def first_time(turn: int) -> None:
            with PeakMemory() as memory:
                side(turn)
            peaks[name] = memory.peak / 1e6

        return lambda turn: first_time(turn) if count_memory and turn == 0 else side(turn)

    sides = {"ours": weighed("ours", ours), "baseline": weighed("baseline", baseline)}
    seconds = time_in_turn(sides | {"matmuls": matmuls}, repeats, hardware)
    return {
        "speedup": ratio(seconds, "baseline", "ours"),
        "matmul_share": ratio(seconds, "matmuls", "ours"),
        "peak_megabytes": peaks,
        **conditions(hardware),
        **spreads(seconds),
        # Both sides draw from one distribution, so these should agree.
        "completed_words": {
            "ours": float(torch.cat(list(map(_open_lengths, grown.values()))).float().mean()),
            "baseline": float(torch.cat(lengths).float().mean()),
        },
    }


@torch.no_grad()
def generate_rollouts(model: Any, contexts: Tensor, endings: Tensor, rollouts: int) -> Tensor:
    """One batched call for each position, on the endings that are still open there. Returns the
    number of words in each completed ending."""
    config, lengths = model.generation_config, []
    for size in range(1, endings.shape[1]):
        texts = [
            F.pad(row[is_word(row)] - FIRST_WORD, (1, 0), value=config.bos_token_id)
            for row in torch.cat([contexts, endings[:, :size]], 1)[is_word(endings[:, size - 1])]
        ]
        if not texts:
            break
        ids = pad_sequence(texts, True, -1, "left").to(model.device)
        written = model.generate(
            input_ids=ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            do_sample=True,
            top_k=0,
            num_return_sequences=rollouts,
            min_new_tokens=0,
            max_new_tokens=endings.shape[1] - size,
        )[:, ids.shape[1] :]
        lengths.append(size + (written != config.eos_token_id).sum(1).cpu())
    return torch.cat(lengths)


def _open_lengths(tokens: Tensor) -> Tensor:
    """As `generate_rollouts` returns, from the `tokens` of `Branches`."""
    words = is_word(tokens[:, 1:]).sum(2).view(len(tokens), -1, ROLLOUTS)
    return words[tokens[:, 0, :-1] > END].flatten()


@torch.no_grad()
def _multiply(model: Any, read: int, prefixes: int) -> None:
    """The weight products for each context token and each distinct prefix, and nothing else."""
    head = model.get_output_embeddings()
    for module in model.modules():
        weight = getattr(module, "weight", None)
        if weight is not None and weight.dim() == 2 and not isinstance(module, torch.nn.Embedding):
            tile, rows = (
                weight.new_ones(256, weight.shape[1]),
                prefixes + read * (module is not head),
            )
            for start in range(0, rows, len(tile)):
                F.linear(tile[: rows - start], weight)
