import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from storyray import StoryrayError
from storyray.bench.memory import PeakMemory
from storyray.data.tokens import END, FIRST_WORD, PAD, START, is_word, previous_tokens
from storyray.models import naive
from storyray.models.hardware import Hardware
from storyray.models.inference import Sampler
from storyray.models.policy import Sampling
from storyray.models.weights import flatten_weights
from tests import toy

FAMILIES = {
    "llama": ("llama", {}, True),
    "gpt2": ("gpt2", {}, True),
    "gpt2 with lora": ("gpt2 with lora", {}, True),
    "a sliding window": ("mistral", {"sliding_window": 3}, True),
    "scaled logits": ("granite", {"logits_scaling": 3.0}, True),
    "an attention of its own": ("bloom", {}, False),
    "capped attention": ("gemma2", {"final_logit_softcapping": None}, False),
}


def plain_log_probs(generator, context, prefix):
    """Of the token after `prefix`, from the model as `transformers` runs it, with no cache."""
    words = torch.cat([context, prefix])
    words = words[is_word(words)] - FIRST_WORD
    ids = F.pad(words, (1, 0), value=generator.special_tokens.opening)
    with torch.no_grad():
        logits = generator.model(input_ids=ids[None], use_cache=False).logits[0, -1]
    return logits[
        [generator.special_tokens.closing, *range(generator.special_tokens.vocabulary)]
    ].log_softmax(0)


@pytest.mark.parametrize("family", FAMILIES)
def test_decoder_states_equal_transformers_own_uncached_passes(device, family):
    kind, changes, uses_kv_cache = FAMILIES[family]
    policy, twin = (toy.make_policy(device, 12, kind, **changes) for _ in range(2))
    twin.generator.model.config._attn_implementation = "eager"
    contexts = toy.make_contexts(device)[[0, 1, 1, 2]]  # of mixed lengths, and two that are one
    picks = [[0, 0, 1, 2, 3, 3], [0, 1, 1, 4, 5], [2, 3, 3, 4]]  # the middle context dies out
    assert policy.generator.uses_kv_cache == uses_kv_cache

    state, rows = policy.generator.encode(contexts), torch.arange(4, device=device)
    prefixes = contexts.new_full((4, 1), START)
    for pick in map(contexts.new_tensor, [*picks, [0]]):
        with torch.no_grad():
            state, decoded = state.step(prefixes[:, -1])
            logits = F.linear(decoded.features, *policy.generator.output_layer)
        for row, prefix, own in zip(rows, prefixes, logits, strict=True):
            expected = plain_log_probs(twin.generator, contexts[row], prefix)
            assert_close(
                own[[END, *range(FIRST_WORD, 12)]].log_softmax(0), expected, atol=1e-4, rtol=1e-4
            )
        fresh = torch.randint(FIRST_WORD, 12, (len(pick), 1), device=device)
        state, rows, prefixes = (
            state.select(pick),
            rows[pick],
            torch.cat([prefixes[pick], fresh], 1),
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_teacher_forcing_equals_transformers_own_passes(family):
    kind, changes, _ = FAMILIES[family]
    policy, twin = (toy.make_policy(kind=kind, **changes) for _ in range(2))
    twin.generator.model.config._attn_implementation = "eager"
    contexts, endings = toy.make_contexts()[[0, 1, 1, 2]], toy.every_ending()[[0, 5, -1, 20]]

    logits = F.linear(
        policy.generator.teacher_forced(contexts, endings).features, *policy.generator.output_layer
    )

    for row, position in (endings != PAD).nonzero().tolist():
        expected = plain_log_probs(twin.generator, contexts[row], endings[row, :position])
        own = logits[row * toy.LENGTH + position, [END, *range(FIRST_WORD, 8)]]
        assert_close(own.log_softmax(0), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [("gemma2", {"final_logit_softcapping": 1.0}, "soft-capped"), ("roberta", {}, "reads ahead")],
)
def test_a_model_whose_probabilities_would_be_wrong_is_refused(kind, changes, message):
    with pytest.raises(StoryrayError, match=message):
        toy.make_policy(kind=kind, **changes)


@pytest.mark.parametrize("kind", toy.KINDS[1:])
def test_a_context_is_read_once_and_held_once_however_many_branches_it_has(kind):
    policy = toy.make_policy(vocabulary=128, kind=kind)
    long = torch.tensor([[START, *[toy.A, toy.C] * 100, END]])
    sampler, read = Sampler(policy, toy.hardware("cpu")), []
    embedding = sampler._network.generator.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, given, __: read.append(given[0].numel()))

    with PeakMemory() as memory:
        results = sampler.sample(long.expand(4, -1), torch.arange(4), 16, toy.LENGTH, Sampling())

    branches = results.tokens.shape[0] * results.tokens.shape[1]
    assert read[0] == 201
    assert sum(read[1:]) <= branches * 2
    assert memory.peak < branches * 201 * policy.generator.cache_per_token * 4 / 2


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@torch.no_grad()
def test_an_endings_prefix_is_held_once_however_many_branches_fork_from_it(kind):
    generator = toy.make_policy(kind=kind, num_hidden_layers=24).generator
    state, branches, prefix = generator.encode(toy.make_contexts()[:1]), 50, 40
    for token in [START, *[toy.A] * prefix]:
        state, _ = state.step(torch.tensor([token]))

    with PeakMemory() as memory:
        state.select(torch.zeros(branches, dtype=torch.long)).step(torch.full((branches,), toy.C))

    assert memory.peak < branches * prefix * generator.cache_per_token * 4 / 4


def test_rollouts_stay_within_the_caches_budget_and_come_out_the_same():
    policy, contexts = toy.make_policy(kind="gpt2"), toy.make_contexts()
    results = []
    for budget in (2**30, 2**13):
        sampler = Sampler(policy, toy.hardware("cpu", cache_bytes=budget))
        with PeakMemory() as memory:
            results.append(sampler.sample(contexts, torch.arange(3), 9, toy.LENGTH, Sampling()))
        results.append(memory.peak)

    assert torch.equal(results[0].tokens, results[2].tokens)
    assert results[3] < results[1] / 2


def test_after_a_sentence_the_next_one_and_its_end_are_predicted_from_one_state():
    policy, story = toy.make_policy(kind="llama"), torch.tensor([[toy.A, END, START, toy.C, END]])

    decoded = policy.generator.teacher_forced(story[:, :0], story)

    assert torch.equal(decoded.features[1], decoded.features[3])
    policy.banned[[START, END], END] = 1
    probs = naive.logits(policy, decoded, previous_tokens(story)[0]).softmax(1)[:, END]
    assert probs[1] > 0 == probs[3]


@torch.no_grad()
def test_logits_far_from_zero_keep_their_differences_in_bfloat16():
    policy, contexts = toy.make_policy(vocabulary=64, kind="gpt2"), toy.make_contexts()
    model, hardware = policy.generator.model, Hardware.detect("cpu", "bfloat16")
    # As in GPT-2 itself, one feature is large and constant, and lowers every logit by about 60.
    model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0] = 0, 120
    model.lm_head.weight[:, 0] = -0.5 + torch.randn(len(model.lm_head.weight)) / 200
    sampler = Sampler(policy, hardware)
    model.lm_head.weight[:, 0] += torch.randn(len(model.lm_head.weight)) / 200
    sampler.load(flatten_weights(policy))

    sampled = sampler.sample(contexts, torch.arange(3), 0, 8, Sampling())

    exact = policy(contexts, sampled.endings.long())
    with hardware.autocast():
        trained = policy(contexts, sampled.endings.long())
    assert_close(sampled.log_probs, exact, atol=0.05, rtol=0)
    assert_close(trained, exact, atol=0.05, rtol=0)
