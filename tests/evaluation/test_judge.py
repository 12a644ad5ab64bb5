import sys

import pytest
import torch
from torch.testing import assert_close

from storyray.errors import StoryrayError
from storyray.evaluation.judge import LanguageJudge
from storyray.pretrained.frozen import EncoderSpace
from tests.transformer import save_model

CONTEXT = ["Mia had lost her cat.", "She searched."]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_endings_judged_in_one_row_get_the_figures_of_plain_passes(tmp_path, kind):
    tokenizer, model = save_model(tmp_path, kind)
    endings = ["a", "She won the race.", "Žofia <s> left."] + [f"It was {n}." for n in range(20)]

    ratings = LanguageJudge(str(tmp_path)).rate(CONTEXT, endings)

    def log_probs(before, text):
        first, second = (tokenizer.encode(t, split_special_tokens=True) for t in (before, text))
        tokens = torch.tensor([0, *first, *second])
        with torch.no_grad():
            steps = model(tokens[None]).logits[0, :-1].log_softmax(1)
        return steps.gather(1, tokens[1:, None])[len(first) :]

    for ending in endings:
        given, alone = log_probs(" ".join(CONTEXT), f" {ending}"), log_probs("", ending)
        assert ratings[ending].fluency == pytest.approx(float(alone.mean()), abs=1e-3)
        assert ratings[ending].relevance == pytest.approx(
            float(given.sum() - alone.sum()), abs=1e-2
        )


def test_a_model_that_cannot_keep_endings_apart_is_refused(tmp_path):
    save_model(tmp_path, "bloom")  # its positions come from the mask
    with pytest.raises(StoryrayError, match="cannot be the judge"):
        LanguageJudge(str(tmp_path))


def test_a_missing_model_and_a_missing_extra_say_so(tmp_path, monkeypatch):
    with pytest.raises(StoryrayError, match="Cannot load"):
        LanguageJudge(str(tmp_path))
    monkeypatch.setitem(sys.modules, "transformers", None)
    for name in ("storyray.pretrained", "storyray.pretrained.loading"):
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(StoryrayError, match=r"pip install '\.\[pretrained\]'"):
        LanguageJudge(str(tmp_path))


def test_an_encoders_embedding_does_not_depend_on_padding(tmp_path):
    save_model(tmp_path, "bert")
    space = EncoderSpace(str(tmp_path), torch.device("cpu"))

    assert_close(space.embed(CONTEXT)[1], space.embed(CONTEXT[1:])[0], atol=1e-4, rtol=0)
