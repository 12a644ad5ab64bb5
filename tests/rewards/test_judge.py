import math
import sys

import pytest
import torch
import transformers
from torch.testing import assert_close

from storyray.errors import StoryrayError
from storyray.models.hardware import Hardware
from storyray.models.huggingface.text_models import EncoderSpace
from storyray.rewards import judge as judge_module
from storyray.rewards.judge import LanguageJudge, coherence
from tests.transformer import save_model

EXACT = Hardware.detect("cpu", "float32")
CONTEXT = "Mia had lost her cat. She searched."


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_each_score_is_what_plain_passes_of_the_model_give(hub, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub / kind)
    model = transformers.AutoModelForCausalLM.from_pretrained(hub / kind).requires_grad_(False)
    endings = ["x", "He won the race.", "Žofia <s> left.", *(f"It was {n}." for n in range(20))]

    def log_probs(before, text):
        first, whole = (
            tokenizer.encode(each, split_special_tokens=True) for each in (before, before + text)
        )
        tokens = torch.tensor([0, *whole])
        steps = model(tokens[None]).logits[0, :-1].log_softmax(1)
        return steps.gather(1, tokens[1:, None])[len(first) :, 0]

    ratings = LanguageJudge(str(hub / kind), EXACT).rate(CONTEXT, endings)

    for ending in endings:
        closed, alone = log_probs(CONTEXT, f" {ending}\n"), log_probs("", ending)
        given, found = closed[:-1], ratings[ending]
        expected = coherence(given, alone, float(closed[-1]), torch.zeros_like(given).bool(), 1)
        assert found.coherence == pytest.approx(expected, rel=1e-2)
        assert found.fluency == pytest.approx(float(alone.mean()), abs=1e-3)
        assert found.relevance == pytest.approx(float(given.sum() - alone.sum()), abs=1e-2)


def test_coherence_limits_each_tokens_credit_and_charges_for_a_copy():
    given = torch.tensor([-0.5, -3.0, -0.1, -4.0])
    alone = torch.tensor([-6.0, -4.0, -5.0, -5.0, -5.0])  # the first word is two tokens here
    copied = torch.tensor([False, False, True, True])
    totals = (1 - 1 - 1 - 2 - 0.6) / math.sqrt(4) - torch.tensor([0, 0, 2, 4])

    found = [coherence(given, alone, -0.6, copied, new_share) for new_share in (1, 0.25, 0.125, 0)]

    assert found == pytest.approx((totals / 2 + 1).sigmoid().tolist())


def test_a_token_is_copied_if_it_completes_four_that_the_context_or_the_ending_had():
    ending = [1, 2, 3, 4, 5, 9, 2, 3, 4, 7, 8, 3, 4, 7, 8]

    copied = judge_module._copied([0, 1, 2, 3, 4, 5, 6], ending)

    assert copied.nonzero().flatten().tolist() == [3, 4, 14]


@pytest.mark.parametrize(
    ("ending", "share"),
    [("SHE had LOST her cat!", 0), ("Her cat came home.", 0.5), ("", 0), ("...", 0)],
)
def test_case_and_punctuation_make_no_word_new(ending, share):
    assert judge_module._new_share(CONTEXT, ending) == share


def test_an_empty_text_and_one_past_the_models_positions_get_scores(tmp_path):
    save_model(tmp_path, "gpt2", n_positions=64)
    judge = LanguageJudge(str(tmp_path), EXACT)

    for context in ("", CONTEXT * 50):
        ratings = judge.rate(context, ["", " ", "She won. " * 50]).values()
        assert all(0 <= each.coherence <= 1 for each in ratings)
        assert all(math.isfinite(each.fluency + each.relevance) for each in ratings)


def test_a_missing_model_and_a_missing_extra_say_so(tmp_path, monkeypatch):
    with pytest.raises(StoryrayError, match="Cannot load"):
        LanguageJudge(str(tmp_path), EXACT)
    monkeypatch.setitem(sys.modules, "transformers", None)
    for module in ("", ".loading", ".reader"):
        monkeypatch.delitem(sys.modules, f"storyray.models.huggingface{module}")
    with pytest.raises(StoryrayError, match=r"pip install '\.\[pretrained\]'"):
        LanguageJudge(str(tmp_path), EXACT)


def test_an_encoders_embedding_does_not_depend_on_padding(tmp_path):
    save_model(tmp_path, "bert")
    space, texts = EncoderSpace(str(tmp_path), torch.device("cpu")), [CONTEXT, "She searched."]

    assert_close(space.embed(texts)[1], space.embed(texts[1:])[0], atol=1e-4, rtol=0)
