"""Each family of models, tiny and random, is exact in every use or is refused as it is checked."""

import json
import pickle

import pytest
import torch
import transformers
from torch.testing import assert_close

from storyray import StoryrayError
from storyray.data.corpus import encode_contexts
from storyray.data.tokens import END, FIRST_WORD, START, is_word
from storyray.endings.model_checks import check_models
from storyray.endings.model_store import ModelStore
from storyray.endings.training.initialization import new_policy
from storyray.models.hardware import Hardware
from storyray.models.huggingface.export import save_for_transformers
from storyray.models.huggingface.reader import EndingReader
from storyray.models.huggingface.tokenizer import load_pretrained_tokenizer
from storyray.models.inference import Sampler
from storyray.models.policy import Sampling
from storyray.models.weights import trainable
from storyray.runs.files import write_tensors
from storyray.systems.recipes import load_settings
from tests.local import TINY, column, train_locally
from tests.transformer import assert_read_exactly, save_model

CACHED, UNCACHED = "uses the KV cache", "runs the whole text for each token"

HEADS = {"num_key_value_heads": 2, "head_dim": 4}
WINDOW = {"sliding_window": 12}  # longer than the generator's own probe, and shorter than a story
LOCAL = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = HEADS | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
DEEPSEEK = {
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    **{"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4},
    **{"q_lora_rank": 8, "kv_lora_rank": 8},
    **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4},
}

FAMILIES = {
    "bamba": (UNCACHED, HEADS | MAMBA | {"attn_layer_indices": [1]}),
    "bloom": (UNCACHED, {}),
    "cohere": (CACHED, HEADS),
    "deepseek_v3": (CACHED, DEEPSEEK),
    "falcon": (UNCACHED, {}),
    "falcon_h1": (UNCACHED, HEADS | MAMBA | {"mamba_d_ssm": 32}),
    "gemma": (CACHED, HEADS),
    "gemma2": ("soft-capped", LOCAL),
    "gemma3_text": (CACHED, HEADS | LOCAL),
    "gpt2": (CACHED, {}),
    "gpt_bigcode": (CACHED, {}),
    "gpt_neo": (UNCACHED, {"attention_types": [[["global", "local"], 1]], "window_size": 12}),
    "gpt_neox": (CACHED, {"rotary_pct": 0.5}),
    "gpt_oss": (UNCACHED, EXPERTS | LOCAL),
    "gptj": (CACHED, {"rotary_dim": 2}),
    "granite": (CACHED, {"logits_scaling": 3.0}),
    "granitemoehybrid": (
        UNCACHED,
        EXPERTS | MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    ),
    "lfm2": (UNCACHED, HEADS | {"layer_types": ["conv", "full_attention"]}),
    "llama": (CACHED, {}),
    "llama4_text": (UNCACHED, EXPERTS | {"intermediate_size_mlp": 16, "attention_chunk_size": 12}),
    "mamba": (UNCACHED, {"state_size": 4, "intermediate_size": ...}),
    "mamba2": (
        UNCACHED,
        {"num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 8},
    ),
    "mistral": (CACHED, WINDOW),
    "mixtral": (CACHED, EXPERTS),
    "mpt": (UNCACHED, {}),
    "olmo2": (CACHED, HEADS),
    "olmoe": (CACHED, QWEN_EXPERTS),
    "opt": (CACHED, {"ffn_dim": 16, "init_std": 0.25}),
    "phi": (CACHED, {}),
    "phi3": (CACHED, WINDOW),
    "phimoe": (CACHED, EXPERTS | WINDOW),
    "qwen2": (CACHED, HEADS),
    "qwen2_moe": (
        CACHED,
        QWEN_EXPERTS | LOCAL | {"use_sliding_window": True, "shared_expert_intermediate_size": 16},
    ),
    "qwen3": (CACHED, HEADS),
    "qwen3_moe": (CACHED, QWEN_EXPERTS),
    "roberta": ("reads ahead", {}),
    "smollm3": (CACHED, HEADS),
    "stablelm": (UNCACHED, HEADS | {"partial_rotary_factor": 0.5}),
    "starcoder2": (CACHED, HEADS | WINDOW),
    "t5": ("encoder-decoder", {"d_ff": 16, "d_kv": 4}),
}
NO_JUDGES = {"roberta": "not a causal language model", "t5": "encoder-decoder"}
QUICK = [("phimoe", 2), ("granitemoehybrid", None)]

STORIES = [["Mia had lost her cat.", "She searched every street in the town."], ["Tom ran."]]
LENGTH = 4


def rows():
    for family in FAMILIES:
        for rank in (None, 2):
            marks = [] if (family, rank) in QUICK else [pytest.mark.slow]
            yield pytest.param(
                family, rank, marks=marks, id=f"{family}-{(rank and 'lora') or 'full'}"
            )


def overrides_for(folder, family, rank):
    # Many models' configurations name another end token than their tokenizers do.
    save_model(folder, family, **FAMILIES[family][1], eos_token_id=7)
    return f"generator.pretrained={folder}", f"generator.lora_rank={json.dumps(rank)}"


@torch.no_grad()
def plain_log_probs(model, policy, context, ending):
    """Returns an ending's log-probabilities, from one pass of `transformers` and the bans."""
    ending, words = ending[ending > START], context[is_word(context)] - FIRST_WORD
    ids = torch.cat([words.new_zeros(1), words, ending[:-1] - FIRST_WORD])
    logits = model(ids[None], use_cache=False).logits[0, len(words) :]
    unwritten = policy.generator.special_tokens.unwritten
    logits[:, [token for token in unwritten if 0 < token < logits.shape[1]]] = -torch.inf
    logits[0, 0] = -torch.inf  # no ending is empty
    targets = torch.where(ending == END, 0, ending - FIRST_WORD)
    return logits.log_softmax(1).gather(1, targets[:, None])[:, 0]


@pytest.mark.parametrize(("family", "rank"), list(rows()))
def test_as_the_generator(tmp_path, family, rank):
    verdict, base, export = FAMILIES[family][0], tmp_path / "base", tmp_path / "export"
    lowered = "precision=bfloat16", f"data.max_ending_tokens={LENGTH}"
    settings = load_settings("smoke", [*overrides_for(base, family, rank), *lowered])
    if verdict not in (CACHED, UNCACHED):
        with pytest.raises(StoryrayError, match=verdict):
            check_models(settings)
        return
    check_models(settings)
    tokenizer = load_pretrained_tokenizer(str(base))
    policy, contexts = new_policy(settings, tokenizer), encode_contexts(STORIES, tokenizer, 96)
    assert policy.generator.uses_kv_cache == (verdict == CACHED)

    def sample(precision):
        sampler = Sampler(pickle.loads(pickle.dumps(policy)), Hardware.detect("cpu", precision))
        return sampler.sample(contexts, torch.arange(2), 1, LENGTH, Sampling())

    rough = sample("bfloat16")
    with Hardware.detect("cpu", "bfloat16").autocast():
        log_probs = policy(contexts, rough.endings.long())
    assert (log_probs - rough.log_probs).abs().median() < 0.1
    log_probs.sum().backward()
    # Several trainers would wait for ever for a gradient that never came.
    assert [name for name, each in trainable(policy).items() if each.grad is None] == []
    torch.optim.Adam(trainable(policy).values(), lr=0.02).step()

    sampled = sample("float32")
    endings = sampled.endings.long()
    ModelStore(tmp_path).save_policy("mle", policy)
    reopened = ModelStore(tmp_path).load_policy("mle")
    notes = save_for_transformers(reopened.generator, tokenizer, LENGTH, export)
    write_tensors(ModelStore(export).generator_file("mle"), {}, notes)

    for each in (policy, reopened, ModelStore(export).load_policy("mle")):
        assert_close(each(contexts, endings), sampled.log_probs, atol=1e-3, rtol=0)
    plain = transformers.AutoModelForCausalLM.from_pretrained(export, attn_implementation="eager")
    for context, ending, actual in zip(contexts, endings, sampled.log_probs, strict=True):
        expected = plain_log_probs(plain, policy, context, ending)
        assert_close(actual[: len(expected)], expected, atol=1e-3, rtol=0)
    assert plain.config.eos_token_id == plain.generation_config.eos_token_id == 0
    # As the model card says. For Qwen 2, AutoTokenizer ignores how tokenizer.json treats spaces.
    exported_tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(export)
    prompt = exported_tokenizer.encode(" ".join(STORIES[0]))
    assert prompt == [0, *(contexts[0, is_word(contexts[0])] - FIRST_WORD).tolist()]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_as_the_judge(tmp_path, family):
    save_model(tmp_path, family, **FAMILIES[family][1])
    exact = Hardware.detect("cpu", "float32")
    if family in NO_JUDGES:
        with pytest.raises(StoryrayError, match=NO_JUDGES[family]):
            EndingReader(str(tmp_path), exact)
    else:
        endings = ["She won.", "It came home at last.", "He never went back there."]
        assert_read_exactly(EndingReader(str(tmp_path), exact), " ".join(STORIES[0]), endings)


@pytest.mark.slow
def test_a_mixture_of_experts_goes_through_every_phase_with_lora(tmp_path):
    overrides = overrides_for(tmp_path / "base", "qwen3_moe", 2)

    run = train_locally(tmp_path / "run", *TINY, *overrides, "mle.learning_rate=0.01")

    assert max(column(run, "adversarial", "log_prob_gap")) < 1e-4
