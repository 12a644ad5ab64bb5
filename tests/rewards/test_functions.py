import psutil
import pytest
import torch
import transformers

from storyray import StoryrayError
from storyray.config.rewards import Reward
from storyray.rewards.functions import RewardFunctions
from tests.transformer import save_model

TEXTS = ["Žofia came home.\nAt last.", "No."]
CONTEXTS = ["It was late.", "Did it rain?"]


def panel_of(function, **settings):
    name = function if ":" in function else f"tests.rewards.functions:{function}"
    return RewardFunctions({"mine": Reward(function=name, **settings)})


@pytest.mark.parametrize(
    ("function", "scores"),
    [("brevity", [-0.25, -0.03]), ("as_array", [25, 3]), ("as_truths", [1, 0])],
)
def test_a_function_may_return_any_sequence_of_numbers(function, scores):
    functions = panel_of(function)
    for _ in range(2):
        assert functions.score("mine", CONTEXTS, TEXTS).tolist() == pytest.approx(scores)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("raises", r"raised ZeroDivisionError: division by zero, at .*functions.py:\d+"),
        ("sleeps", r"no answer in 0.3 seconds \(its timeout\), at .*functions.py:\d+"),
        ("sleeps_in_a_pool", "no answer in 0.3 seconds"),
        ("backtracks", "no answer in 0.3 seconds"),
        ("not_a_number", "returned nan for 'No.'"),
        ("too_few", "returned 1 scores for 2 texts"),
        ("one_for_all", "returned 1.0, and not a list"),
        ("columns", r"returned \[1.0, 2.0\] for"),
        ("exits", "raised SystemExit: 3"),
        ("dies", "ended its process, with status 3"),
        ("absent", "raised AttributeError"),
        ("no_such_module:score", "No module named 'no_such_module'"),
    ],
)
def test_a_function_that_misbehaves_is_named_and_leaves_no_process(function, cause):
    before = set(psutil.Process().children())

    with pytest.raises(
        StoryrayError, match=rf"^The reward 'mine' \(.*{function}\) failed.*{cause}"
    ):
        panel_of(function, timeout=0.3).score("mine", CONTEXTS, TEXTS)

    assert set(psutil.Process().children()) <= before


def test_a_module_is_found_in_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "my_rewards.py").write_text(
        "class Taste:\n    two = lambda texts: [2] * len(texts)"
    )
    monkeypatch.chdir(tmp_path)

    assert panel_of("my_rewards:Taste.two").score("mine", CONTEXTS, TEXTS).tolist() == [2, 2]


def test_a_classifier_gives_its_labels_probability_in_the_texts_order(hub):
    name, texts = str(hub / "distilbert"), [*TEXTS, "She found her cat at last, and was glad."]
    classify = transformers.pipeline("text-classification", name, top_k=None, device="cpu")
    expected = [{e["label"]: e["score"] for e in each}["LABEL_1"] for each in classify(texts)]

    scores = RewardFunctions({"mood": Reward(classifier=name, label="label_1")}).score(
        "mood", [""] * len(texts), texts
    )

    torch.testing.assert_close(scores, torch.tensor(expected), atol=1e-4, rtol=0)
    with pytest.raises(StoryrayError, match=r"'mood'.*LABEL_0, LABEL_1"):
        RewardFunctions({"mood": Reward(classifier=name, label="happy")}).smoke_test()


def test_a_decoder_with_few_positions_and_no_pad_id_scores_long_texts_in_batches(tmp_path):
    tokenizer, model = save_model(tmp_path, "gpt2", n_positions=16)
    model.config.update({"pad_token_id": None, "num_labels": 1})
    transformers.GPT2ForSequenceClassification(model.config).save_pretrained(tmp_path)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(tmp_path)
    functions, texts = (
        RewardFunctions({"mood": Reward(classifier=str(tmp_path))}),
        ["Far. " * 40, "No."],
    )

    alone = torch.cat([functions.score("mood", [""], [text]) for text in texts])

    torch.testing.assert_close(
        functions.score("mood", [""] * len(texts), texts), alone, atol=1e-4, rtol=0
    )
