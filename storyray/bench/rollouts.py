"""`storyray bench rollouts`: times Monte Carlo rewards against the best published design.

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
from storyray.bench.timing import contexts_in_turn, count_prefixes, ratio, report, time_in_turn
from storyray.data.tokens import PAD, is_word
from storyray.endings.model_store import ModelStore
from storyray.errors import StoryrayError
from storyray.models.discriminators.base import Discriminator
from storyray.models.discriminators.lstm import LstmDiscriminator
from storyray.models.hardware import Hardware, packed_dense, using_threads
from storyray.models.inference import Sampler, Scorer
from storyray.models.policy import Policy, Sampling
from storyray.models.randomness import example_keys
from storyray.runs.recognition import require_run
from storyray.storage import locate

CONTEXTS, ROLLOUTS = 32, 8
LENGTH = 22  # 20 words in subwords, and the end token


def bench_rollouts(
    run: str | Path, repeats: int = 5, threads: int | None = None, device: str | None = None
) -> dict[str, Any]:
    """Times the rewards of sampled endings to 32 of the run's test contexts, at M = 8.

    Our side is what a sampler and a scorer run. It also samples the endings, which the baseline is
    given. Each turn has different contexts.
    """
    require_run(locate(run))
    store = ModelStore(locate(run))
    stage = store.choose_stage()
    if device not in (None, "cpu", "cuda") or (device == "cuda" and not torch.cuda.is_available()):
        raise StoryrayError(f"This machine has no device '{device}'.")
    default, float32 = Hardware.detect(device), Hardware.detect(device, "float32")
    policy = store.load_policy(stage).to(default.device)
    stored = store.load_contexts()
    if policy.generator.cache_per_token:
        from storyray.bench.transformer_rollouts import bench_transformer_rollouts

        with using_threads(threads):
            return bench_transformer_rollouts(policy, stored, repeats, default)
    discriminator = store.load_discriminator(stage).to(default.device)
    if not isinstance(discriminator, LstmDiscriminator):
        raise StoryrayError("The baseline needs the LSTM discriminator. Give a run with one.")

    contexts = partial(contexts_in_turn, stored, CONTEXTS)

    def ours(hardware: Hardware) -> Callable[[int], tuple[Tensor, Tensor]]:
        sampler, scorer = Sampler(policy, hardware), Scorer(discriminator, hardware)

        def side(turn: int) -> tuple[Tensor, Tensor]:
            batch, rng_keys = contexts(turn), example_keys(CONTEXTS, "bench", turn)
            tokens = sampler.sample(batch, rng_keys, ROLLOUTS, LENGTH, Sampling()).tokens
            return tokens, scorer.rewards(batch, tokens)

        return side

    with using_threads(threads):
        sides: dict[str, Callable[[int], Any]] = {"ours": ours(default)}
        if default != float32:
            sides["ours_float32"] = ours(float32)
        # An untimed pass gives the baseline its endings, and captures a CUDA graph for each shape.
        outputs = {name: list(map(side, range(repeats + 1))) for name, side in sides.items()}
        branches = [tokens.long() for tokens, _ in outputs["ours"]]
        products = [
            _matmuls(policy, discriminator, contexts(turn), tokens, default)
            for turn, tokens in enumerate(branches)
        ]
        expected: list[Tensor] = []

        def baseline(turn: int) -> None:
            inputs = contexts(turn).to(default.device), branches[turn][:, 0]
            expected.append(baseline_rewards(policy, discriminator, *inputs, ROLLOUTS))

        sides |= {"baseline": baseline, "matmuls": lambda turn: products[turn]()}
        seconds = time_in_turn(sides, repeats, default)
        token_count = sum(int((tokens[:, 0] != PAD).sum()) for tokens in branches)
        in_float32 = "ours" if default == float32 else "ours_float32"
        return {
            "speedup": ratio(seconds, "baseline", "ours"),
            "speedup_float32": ratio(seconds, "baseline", in_float32),
            "matmul_share": ratio(seconds, "matmuls", "ours"),
            **report(default, seconds),
            "mean_reward": {
                "ours": sum(float(rewards.sum()) for _, rewards in outputs["ours"]) / token_count,
                "baseline": sum(float(rewards.sum()) for rewards in expected) / token_count,
            },
            "ending_tokens": token_count / CONTEXTS / len(branches),
            "distinct_prefixes": sum(map(count_prefixes, branches)) // len(branches),
            "vocabulary": len(policy.banned),
            "width": policy.generator.output_layer[0].shape[1],
        }


def _matmuls(
    policy: Policy,
    discriminator: Discriminator,
    contexts: Tensor,
    tokens: Tensor,
    hardware: Hardware,
) -> Callable[[], None]:
    """Returns a function that does only the weight products that no design can avoid.

    Those are for each distinct prefix, ending and context token, in full tiles on packed weights.
    The products of attention are left out, which understates `matmul_share`.
    """
    weights = dict(policy.named_parameters()) | dict(discriminator.named_parameters())
    words, endings = int(is_word(contexts).sum()), sum(len(row.unique(dim=0)) for row in tokens)
    prefixes = count_prefixes(tokens)
    encoder = "generator.encoder" if hasattr(policy.generator, "encoder") else "generator.decoder"
    rows = {
        (encoder, "generator.attention_keys", "generator.copy_keys"): words,
        ("generator.decoder", "generator.project", "generator.embedding"): prefixes,
        ("words",): words + prefixes - len(tokens),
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
