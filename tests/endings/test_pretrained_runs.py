"""Whole runs with a pretrained generator, a pretrained encoder, or both."""

import shutil

import pytest
import torch
from torch.testing import assert_close

import storyray
from storyray import StoryrayError
from storyray.api.checks import check_run
from storyray.data.corpus import encode_contexts
from storyray.data.tokens import split_sentences
from storyray.models.discriminators.base import human_probability
from storyray.models.huggingface.loading import ENCODER, load_model
from storyray.models.inference import Sampler, Scorer
from storyray.models.policy import Sampling
from storyray.models.weights import flatten_weights, trainable
from storyray.runs.files import read_tensors
from tests import toy
from tests.local import TINY, column, train_locally, weights, with_pretrained
from tests.transformer import save_model

CONTEXT = "Mia had lost her cat. She searched every street."


def test_samplers_and_the_trainer_agree_and_both_networks_learn(pretrained_run, kind):
    run, _ = pretrained_run(kind)

    assert max(column(run, "adversarial", "log_prob_gap")) < 1e-4
    for file in (run.models.generator_file, run.models.discriminator_file):
        before, after = (read_tensors(file(stage))[0] for stage in ("mle", "adversarial"))
        assert sum(not torch.equal(before[name], after[name]) for name in before) > len(before) / 2


@pytest.mark.parametrize("kind", toy.KINDS[1:])
def test_a_stopped_run_resumes_to_the_same_weights(pretrained_run, kind, tmp_path):
    unbroken, overrides = pretrained_run(kind)
    stops = {("mle", 3), ("discriminator", 2), ("adversarial", 3)}

    def stop(progress):
        if (progress.phase, progress.step) in stops:
            stops.remove((progress.phase, progress.step))
            raise KeyboardInterrupt

    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            train_locally(tmp_path, *overrides, "logging.checkpoint_seconds=0", report=stop)

    assert torch.equal(weights(train_locally(tmp_path, *overrides)), weights(unbroken))


def test_with_lora_only_the_adapters_travel_and_are_stored(pretrained_run):
    run, _ = pretrained_run("llama with lora")
    policy = run.models.load_policy("adversarial")
    adapters = sum(p.numel() for name, p in policy.named_parameters() if "lora_" in name)

    assert len(flatten_weights(policy)) == adapters > 0
    held = run.checkpoints.latest("adversarial").tensors
    names = [*read_tensors(run.models.generator_file("mle"))[0], *held]
    assert all("lora_" in name for name in names if "model.model" in name)


def test_a_branch_scores_as_its_text_would_however_it_was_spelt(pretrained_run, kind):
    run, _ = pretrained_run(kind)
    policy, network = run.models.load_policy("mle"), run.models.load_discriminator("mle")
    tokenizer, stories = run.tokenizer, [story[:-1] for story in run.held_out("test")[:3]]
    contexts, setup = encode_contexts(stories, tokenizer, 96), toy.hardware("cpu")
    tokens = Sampler(policy, setup).sample(contexts, torch.arange(3), 2, 6, Sampling()).tokens

    scores = Scorer(network, setup).scores(contexts, tokens)

    respelt = 0
    for row, branch in ((0, 0), (0, 3), (1, 1), (1, 10), (2, 0), (2, 6)):
        written = tokens[row, branch].tolist()
        (spelt,) = tokenizer.encode([tokenizer.decode(written)])
        own = network(split_sentences(contexts[row, None]), torch.tensor([[spelt]]))
        assert_close(scores[row, branch], human_probability(own)[0, 0], atol=1e-4, rtol=0)
        respelt += spelt[:-1] != [token for token in written if token > 2]
    assert respelt, "an untrained generator should spell some text oddly"


def test_a_frozen_encoder_stays_as_it_was_and_does_not_travel(hub, tmp_path):
    frozen = (*with_pretrained(hub, encoder=True), "discriminator.encoder_rate=0")
    network = train_locally(tmp_path, *TINY, *frozen).models.load_discriminator("adversarial")

    original = load_model(str(hub / "bert"), ENCODER).state_dict()
    assert_close(network.reader.encoder.state_dict(), original, atol=0, rtol=0)
    assert not any("encoder" in name for name in trainable(network))


@pytest.mark.parametrize("lora", [False, True])
def test_only_a_lora_run_needs_its_base_model_again_and_the_same_one(hub, tmp_path, lora):
    shutil.copytree(hub / "gpt2", tmp_path / "hub" / "gpt2")
    run = train_locally(tmp_path / "run", *TINY, *with_pretrained(tmp_path / "hub", "gpt2", lora))
    before = list(storyray.generate(run.path, CONTEXT))

    save_model(tmp_path / "hub" / "gpt2", "gpt2", seed=1)

    if lora:
        with pytest.raises(StoryrayError, match="has other weights than when this run"):
            storyray.generate(run.path, CONTEXT)
    else:
        shutil.rmtree(tmp_path / "hub")
        check_run(run.settings, run.path, address=None)
        check_run(run.settings, tmp_path / "new", address=None, reuse=run.path)
        assert list(storyray.generate(run.path, CONTEXT)) == before


def test_a_context_that_the_model_has_no_positions_for_is_refused(tmp_path):
    save_model(tmp_path / "gpt2", "gpt2", n_positions=64)

    with pytest.raises(StoryrayError, match=r"reads at most 64 tokens.*below 40"):
        train_locally(tmp_path / "run", *TINY, *with_pretrained(tmp_path, "gpt2"))


@pytest.mark.parametrize("setting", ["generator.pretrained", "discriminator.encoder"])
def test_a_model_that_is_not_there_is_refused_before_a_run_is_made(tmp_path, setting):
    with pytest.raises(StoryrayError, match="Cannot load"):
        storyray.train("smoke", "sample", tmp_path / "run", [f"{setting}={tmp_path / 'missing'}"])

    assert not (tmp_path / "run" / "run.json").exists()


def test_adapters_do_not_resume_on_another_base(hub, tmp_path):
    def stop(progress):
        if progress.step == 3:
            raise KeyboardInterrupt

    shutil.copytree(hub / "llama", tmp_path / "llama")
    overrides = (
        *TINY,
        *with_pretrained(tmp_path, "llama", lora=True),
        "logging.checkpoint_seconds=0",
    )
    with pytest.raises(KeyboardInterrupt):
        train_locally(tmp_path / "run", *overrides, report=stop)
    save_model(tmp_path / "llama", "llama", seed=1)

    with pytest.raises(StoryrayError, match="other weights than when this run began"):
        train_locally(tmp_path / "run", *overrides)
