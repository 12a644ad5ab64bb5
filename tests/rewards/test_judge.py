import sys

import pytest
import torch
from torch.testing import assert_close

from storyray.errors import StoryrayError
from storyray.models.huggingface.text_models import EncoderSpace
from storyray.rewards.judge import LanguageJudge
from tests.transformer import assert_judged_exactly, save_model

CONTEXT = ["Mia had lost her cat.", "She searched."]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_packed_endings_get_the_ratings_of_separate_passes(hub, monkeypatch, kind):
    judge = LanguageJudge(str(hub / kind))
    monkeypatch.delattr(LanguageJudge, "_separate")
    endings = ["a", "She won the race.", "Žofia <s> left."] + [f"It was {n}." for n in range(20)]

    assert_judged_exactly(judge, CONTEXT, endings)


def test_a_score_does_not_depend_on_neighbours_beyond_a_local_window(tmp_path):
    save_model(tmp_path, "gpt_neo", attention_types=[[["global", "local"], 1]], window_size=100)
    endings = [f"She found it after {n} days." for n in range(16)]

    assert_judged_exactly(LanguageJudge(str(tmp_path)), CONTEXT, endings)


def test_a_story_longer_than_the_models_positions_is_cut_to_fit(tmp_path):
    save_model(tmp_path, "gpt2", n_positions=64)
    judge, ending = LanguageJudge(str(tmp_path)), "She won. " * 50

    assert judge.rate(CONTEXT * 50, [ending]) == judge.rate(CONTEXT * 60, [ending])


def test_a_bidirectional_model_is_refused(tmp_path):
    save_model(tmp_path, "roberta")
    with pytest.raises(StoryrayError, match="cannot be the judge"):
        LanguageJudge(str(tmp_path))


def test_a_missing_model_and_a_missing_extra_say_so(tmp_path, monkeypatch):
    with pytest.raises(StoryrayError, match="Cannot load"):
        LanguageJudge(str(tmp_path))
    monkeypatch.setitem(sys.modules, "transformers", None)
    for name in ("storyray.models.huggingface", "storyray.models.huggingface.loading"):
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(StoryrayError, match=r"pip install '\.\[pretrained\]'"):
        LanguageJudge(str(tmp_path))


def test_an_encoders_embedding_does_not_depend_on_padding(tmp_path):
    save_model(tmp_path, "bert")
    space = EncoderSpace(str(tmp_path), torch.device("cpu"))

    assert_close(space.embed(CONTEXT)[1], space.embed(CONTEXT[1:])[0], atol=1e-4, rtol=0)
