"""`storyray bench rollouts` for a pretrained generator, against `generate` in `transformers`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from storyray.bench.memory import PeakMemory
from storyray.bench.timing import contexts_in_turn, count_prefixes, ratio, report, time_in_turn
from storyray.data.tokens import END, FIRST_WORD, is_word
from storyray.models.hardware import Hardware
from storyray.models.huggingface.export import plain_model
from storyray.models.huggingface.generator import Transformer
from storyray.models.inference import Sampler
from storyray.models.policy import Policy, Sampling
from storyray.models.randomness import example_keys

CONTEXTS, ROLLOUTS, LENGTH = 8, 4, 22


def bench_transformer_rollouts(
    policy: Policy, stored: Tensor, repeats: int, hardware: Hardware
) -> dict[str, Any]:
    """Times M = 4 completions of every prefix of an ending to each of 8 contexts, unscored.

    Both sides have the same precision. Ours also samples the endings.
    """
    compare = partial(_compare, policy, stored, repeats)
    metrics, float32 = compare(hardware, count_memory=True), replace(hardware, dtype=torch.float32)
    exact = metrics if hardware == float32 else compare(float32, count_memory=False)
    return {"speedup": metrics["speedup"], "speedup_float32": exact["speedup"], **metrics}


def _compare(
    policy: Policy, stored: Tensor, repeats: int, hardware: Hardware, count_memory: bool
) -> dict[str, Any]:
    generator, sampler = policy.generator, Sampler(policy, hardware)
    assert isinstance(generator, Transformer)
    model = plain_model(generator, LENGTH).to(hardware.device, hardware.dtype)
    model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
    sampler.sample(stored[:1], example_keys(1, "bench"), 0, 1, Sampling())  # packs its weights
    branches: dict[int, Tensor] = {}
    peaks: dict[str, float] = {}
    lengths: list[Tensor] = []

    contexts = partial(contexts_in_turn, stored, CONTEXTS)

    def ours(turn: int) -> None:
        rng_keys = example_keys(CONTEXTS, "bench", turn)
        sampled = sampler.sample(contexts(turn), rng_keys, ROLLOUTS, LENGTH, Sampling())
        branches[turn] = sampled.tokens.cpu().long()

    def baseline(turn: int) -> None:
        lengths.append(generate_rollouts(model, contexts(turn), branches[turn][:, 0], ROLLOUTS))

    def matmuls(turn: int) -> None:
        _multiply(model, int(is_word(contexts(turn)).sum()), count_prefixes(branches[turn]))

    def counting(side: Callable[[int], None], turn: int) -> None:
        """Measures memory in the warm-up turn alone, since counting is slow."""
        if count_memory and turn == 0:
            with PeakMemory() as memory:
                side(turn)
            peaks[side.__name__] = memory.peak / 1e6
        else:
            side(turn)

    sides = {"ours": partial(counting, ours), "baseline": partial(counting, baseline)}
    seconds = time_in_turn({**sides, "matmuls": matmuls}, repeats, hardware)
    return {
        "speedup": ratio(seconds, "baseline", "ours"),
        "matmul_share": ratio(seconds, "matmuls", "ours"),
        "peak_megabytes": peaks,
        **report(hardware, seconds),
        # Both sides sample from one distribution, so these should agree.
        "completed_words": {
            "ours": float(
                torch.cat(list(map(_completion_lengths, branches.values()))).float().mean()
            ),
            "baseline": float(torch.cat(lengths).float().mean()),
        },
    }


@torch.no_grad()
def generate_rollouts(model: Any, contexts: Tensor, endings: Tensor, rollouts: int) -> Tensor:
    """Calls `generate` once for each position, on the endings that are unfinished there. Returns
    the number of words in each completion."""
    config, lengths = model.generation_config, []
    for size in range(1, endings.shape[1]):
        texts = [
            F.pad(row[is_word(row)] - FIRST_WORD, (1, 0), value=config.bos_token_id)
            for row in torch.cat([contexts, endings[:, :size]], 1)[is_word(endings[:, size - 1])]
        ]
        if not texts:
            break
        ids = pad_sequence(texts, True, -1, "left").to(model.device)
        generated = model.generate(
            input_ids=ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            do_sample=True,
            top_k=0,
            num_return_sequences=rollouts,
            min_new_tokens=0,
            max_new_tokens=endings.shape[1] - size,
        )[:, ids.shape[1] :]
        lengths.append(size + (generated != config.eos_token_id).sum(1).cpu())
    return torch.cat(lengths)


def _completion_lengths(tokens: Tensor) -> Tensor:
    """Returns the lengths that `generate_rollouts` would, for branches [B, P, T]."""
    words = is_word(tokens[:, 1:]).sum(2).view(len(tokens), -1, ROLLOUTS)
    return words[tokens[:, 0, :-1] > END].flatten()


@torch.no_grad()
def _multiply(model: Any, context_tokens: int, prefixes: int) -> None:
    """Does only the weight products, for each context token and each distinct prefix."""
    head = model.get_output_embeddings()
    for module in model.modules():
        weight = getattr(module, "weight", None)
        if weight is not None and weight.dim() == 2 and not isinstance(module, torch.nn.Embedding):
            tile = weight.new_ones(256, weight.shape[1])
            rows = prefixes + context_tokens * (module is not head)
            for start in range(0, rows, len(tile)):
                F.linear(tile[: rows - start], weight)
