"""The benchmarks compare like with like. No test here depends on how fast the machine is."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from storyray import bench_credit, bench_mle, bench_rollouts
from storyray.bench.baseline import baseline_rewards
from storyray.bench.timing import count_prefixes, ratio, time_in_turn
from storyray.config.loading import replace, to_yaml
from storyray.data.tokens import END, PAD
from storyray.models.randomness import example_keys
from storyray.systems.recipes import load_settings
from tests import toy
from tests.toy import A, B

BARE_HOST = """
import runpy, sys
for name in ("ray", "datasets", "nltk", "pydantic", "tokenizers", "yaml", "typer", "rich"):
    sys.modules[name] = None
runpy.run_module("storyray.bench.rollouts", run_name="__main__")
"""


def test_the_baseline_estimates_the_same_rewards(device):
    policy, network = toy.make_policy(device), toy.make_discriminator(device)
    contexts = toy.make_contexts(device).repeat(3, 1)

    branches, ours = toy.sample_and_score(
        policy, network, contexts, example_keys(9, "fair"), 3000, toy.hardware(device)
    )

    baseline = baseline_rewards(policy, network, contexts, branches.endings.long(), 3000)
    assert_close(baseline, ours, atol=0.025, rtol=0)


def test_unavoidable_work_counts_each_prefix_once():
    tokens = torch.tensor([[[A, B, END], [A, END, PAD], [A, A, B], [A, B, A], [A, B, END]]])
    assert count_prefixes(tokens) == len(["", "A", "AB", "AA"])


def test_sides_alternate_and_the_warm_up_turn_is_not_timed():
    calls = []
    sides = {name: lambda turn, name=name: calls.append(f"{name}{turn}") for name in "ab"}

    seconds = time_in_turn(sides, 2, toy.hardware("cpu"))

    assert calls == ["a0", "b0", "a1", "b1", "a2", "b2"]
    assert [len(turns) for turns in seconds.values()] == [2, 2]


def test_a_speedup_survives_uneven_turns_and_one_stall():
    assert ratio({"slow": [2, 20, 200], "fast": [1, 5000, 100]}, "slow", "fast") == 2


def test_the_rollout_benchmark_needs_only_torch_and_safetensors(trained):
    command = [sys.executable, "-c", BARE_HOST, str(trained.path), "--repeats", "1"]

    metrics = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    assert {"speedup", "speedup_float32", "matmul_share", "dtype"} <= metrics.keys()
    assert abs(metrics["mean_reward"]["ours"] - metrics["mean_reward"]["baseline"]) < 0.02


def test_the_mle_benchmark_runs_both_sides_on_a_run_that_decodes_with_guidance(trained, tmp_path):
    run = shutil.copytree(trained.path, tmp_path / "run")
    guided = replace(trained.settings, {"decoding": load_settings("cpu").decoding.model_dump()})
    (run / "settings.yaml").write_text(to_yaml(guided))

    metrics = bench_mle(run, repeats=1)

    assert metrics["stories_per_second"].keys() == {"ours", "plain"}


def test_both_sides_of_the_transformer_benchmark_complete_the_same_prefixes(pretrained_run):
    metrics = bench_rollouts(pretrained_run("llama with lora")[0].path, repeats=1)

    words = metrics["completed_words"]
    assert words["ours"] == pytest.approx(words["baseline"], rel=0.05)
    assert {"speedup", "speedup_float32", "matmul_share", "dtype"} <= metrics.keys()
    assert metrics["peak_megabytes"].keys() == {"ours", "baseline"}


def test_the_credit_benchmark_finds_less_variance_with_more_rollouts(trained):
    def variance(rollouts):
        overrides = [f"adversarial.rollouts={rollouts}"]
        return bench_credit(trained.path, overrides, seconds=0.1, seeds=1, batches=6)

    few, many = variance(1), variance(16)

    assert many["token"]["variance"] < 0.8 * few["token"]["variance"]
    assert many["group"]["variance"] == few["group"]["variance"]
    assert all(few[credit]["steps"] >= 1 for credit in ("token", "stride", "group"))
