"""`storyray bench rollouts`.

Also `python -m storyray.bench.rollouts RUN`, for a host that has only torch and safetensors.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from storyray.bench.baseline import baseline_rewards
from storyray.bench.timing import conditions, contexts_in_turn, ratio, spreads, time_in_turn
from storyray.data.tokens import PAD, is_word
from storyray.endings.model_store import ModelStore
from storyray.errors import StoryrayError
from storyray.models.branches import distinct_prefixes
from storyray.models.discriminators.base import Discriminator
from storyray.models.discriminators.lstm import LstmDiscriminator
from storyray.models.hardware import Hardware, packed_dense, using_threads
from storyray.models.inference import Sampler, Scorer
from storyray.models.policy import Policy, Sampling
from storyray.models.randomness import example_keys
from storyray.runs.versions import require_run
from storyray.storage import locate

CONTEXTS, ROLLOUTS = 32, 8
LENGTH = 22  # 20 words in subwords, and the end token


def bench_rollouts(
    run: str | Path, repeats: int = 5, threads: int | None = None, device: str | None = None
) -> dict[str, Any]:
    """Times the rewards of sampled endings to 32 of the run's test contexts, at M = 8.

    Our side is what a sampler and a scorer run. It also draws the endings; the baseline is given
    them. Each turn has other contexts.
    """
    require_run(locate(run))
    networks = ModelStore(locate(run))
    stage = networks.choose_stage()
    if device not in (None, "cpu", "cuda") or (device == "cuda" and not torch.cuda.is_available()):
        raise StoryrayError(f"This machine has no device '{device}'.")
    default, float32 = Hardware.detect(device), Hardware.detect(device, "float32")
    policy = networks.load_policy(stage).to(default.device)
    stored = networks.load_contexts()
    if policy.generator.cache_per_token:
        from storyray.bench.forking import bench_forking

        with using_threads(threads):
            return bench_forking(policy, stored, repeats, default)
    discriminator = networks.load_discriminator(stage).to(default.device)
    if not isinstance(discriminator, LstmDiscriminator):
        raise StoryrayError(
            "The published design needs the LSTM discriminator. Give a run with one."
        )

    contexts = partial(contexts_in_turn, stored, CONTEXTS)

    def ours(hardware: Hardware) -> Callable[[int], tuple[Tensor, Tensor]]:
        sampler, scorer = Sampler(policy, hardware), Scorer(discriminator, hardware)

        def side(turn: int) -> tuple[Tensor, Tensor]:
            batch, rng_keys = contexts(turn), example_keys(CONTEXTS, "bench", turn)
            tokens = sampler.sample(batch, rng_keys, ROLLOUTS, LENGTH, Sampling()).tokens
            return tokens, scorer.rewards(batch, tokens)

        return side

    with using_threads(threads):
        sides: dict[str, Callable[[int], Any]] = {
            "ours": ours(default),
            "ours_float32": ours(float32),
        }
        if default == float32:
            del sides["ours_float32"]
        # A rehearsal gives the baseline its endings, and captures a GPU's graph for each shape.
        rehearsed = {
            name: [side(turn) for turn in range(repeats + 1)] for name, side in sides.items()
        }
        branches = [tokens.long() for tokens, _ in rehearsed["ours"]]
        products = [
            _products(policy, discriminator, contexts(turn), tokens, default)
            for turn, tokens in enumerate(branches)
        ]
        theirs: list[Tensor] = []

        def baseline(turn: int) -> None:
            given = contexts(turn).to(default.device), branches[turn][:, 0]
            theirs.append(baseline_rewards(policy, discriminator, *given, ROLLOUTS))

        sides |= {"baseline": baseline, "matmuls": lambda turn: products[turn]()}
        seconds = time_in_turn(sides, repeats, default)
        real = sum(int((tokens[:, 0] != PAD).sum()) for tokens in branches)
        return {
            "speedup": ratio(seconds, "baseline", "ours"),
            "speedup_float32": ratio(
                seconds, "baseline", "ours" if default == float32 else "ours_float32"
            ),
            "matmul_share": ratio(seconds, "matmuls", "ours"),
            **conditions(default),
            **spreads(seconds),
            "mean_reward": {
                "ours": sum(float(rewards.sum()) for _, rewards in rehearsed["ours"]) / real,
                "baseline": sum(float(rewards.sum()) for rewards in theirs) / real,
            },
            "ending_tokens": real / CONTEXTS / len(branches),
            "distinct_prefixes": sum(map(distinct_prefixes, branches)) // len(branches),
            "vocabulary": len(policy.banned),
            "width": policy.generator.output_layer[0].shape[1],
        }


def _products(
    policy: Policy,
    discriminator: Discriminator,
    contexts: Tensor,
    tokens: Tensor,
    hardware: Hardware,
) -> Callable[[], None]:
    """The weight products for each distinct prefix, ending and context token, and nothing else.

    They run in full tiles on packed weights, as fast as this machine can do them. The products of
    attention are left out, which understates the share.
    """
    weights = dict(policy.named_parameters()) | dict(discriminator.named_parameters())
    read, endings = int(is_word(contexts).sum()), sum(len(row.unique(dim=0)) for row in tokens)
    prefixes = distinct_prefixes(tokens)
    reader = "generator.encoder" if hasattr(policy.generator, "encoder") else "generator.decoder"
    rows = {
        (reader, "generator.attention_keys", "generator.copy_keys"): read,
        ("generator.decoder", "generator.project", "generator.embedding"): prefixes,
        ("words",): read + prefixes - len(tokens),
        ("story.weight_ih", "mix"): endings,
    }
    work = []
    with torch.no_grad():
        for parts, count in rows.items():
            for name, weight in weights.items():
                if name.startswith(parts) and weight.dim() == 2:
                    cast = weight.to(hardware.dtype)
                    product = packed_dense(cast, cast.new_zeros(len(cast)), hardware.tile_rows)
                    tile = cast.new_empty(min(count, hardware.tile_rows), cast.shape[1]).normal_()
                    work += [(product, tile[: count - at]) for at in range(0, count, len(tile))]

    @torch.no_grad()
    def multiply() -> None:
        for product, tile in work:
            product(tile)

    return multiply


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time Monte Carlo rewards; print JSON.")
    parser.add_argument("run")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--device", choices=["cpu", "cuda"])
    try:
        print(json.dumps(bench_rollouts(**vars(parser.parse_args()))))
    except StoryrayError as error:
        parser.exit(1, f"Error: {error}\n")
