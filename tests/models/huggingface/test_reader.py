import pytest
import torch
from torch.testing import assert_close

from storyray.errors import StoryrayError
from storyray.models.hardware import Hardware
from storyray.models.huggingface import reader as reader_module
from storyray.models.huggingface.reader import EndingReader
from tests.transformer import assert_read_exactly, save_model

EXACT = Hardware.detect("cpu", "float32")
CONTEXT = "Mia had lost her cat. She searched."
ENDINGS = ["a", "", "She won.", "She won the race.", "She won.", "Žofia <s> left."]
ENDINGS += [f"It was {n}." for n in range(12)]


def rows_read(reader):
    """Returns a list that gets the tokens of each of the model's passes."""
    rows = []
    reader.model.get_input_embeddings().register_forward_pre_hook(
        lambda module, inputs: rows.append(inputs[0][0].tolist())
    )
    return rows


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("context", [CONTEXT, ""])
def test_packed_endings_get_the_log_probs_of_plain_passes(hub, kind, context):
    assert_read_exactly(EndingReader(str(hub / kind), EXACT), context, ENDINGS)


def test_the_context_and_each_shared_prefix_are_read_once(hub):
    reader = EndingReader(str(hub / "llama"), EXACT)
    rows = rows_read(reader)

    reader.log_probs([0, 9, 8], [[5, 6, 7, 1], [4, 1], [5, 6, 3, 1], [5, 6, 7, 2]])

    assert rows == [[0, 9, 8, 4, 5, 6, 3, 7]]


def test_endings_that_overflow_a_row_go_on_in_the_next(hub, monkeypatch):
    reader = EndingReader(str(hub / "llama"), EXACT)
    monkeypatch.setattr(reader_module, "_PACKED_TOKENS", 12)
    rows = rows_read(reader)

    assert_read_exactly(reader, CONTEXT, ENDINGS)
    assert 1 < len(rows) < len(ENDINGS)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"sliding_window": 8}),  # shorter than the context
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 60}),
        ("bloom", {}),  # which takes no positions
        ("mamba", {"state_size": 4, "intermediate_size": ...}),  # which has no attention to mask
    ],
)
def test_a_model_with_a_window_or_no_use_for_the_mask_is_read_exactly(tmp_path, family, changes):
    save_model(tmp_path, family, **changes)
    endings = [f"{n} days went by before she found it." for n in range(8)]

    assert_read_exactly(EndingReader(str(tmp_path), EXACT), CONTEXT, endings)


def test_bfloat16_is_near_float32(hub):
    reader = EndingReader(str(hub / "llama"), Hardware.detect("cpu", "bfloat16"))

    assert_read_exactly(reader, CONTEXT, ENDINGS, tolerance=0.1)


def test_hidden_states_are_those_of_a_plain_pass_through_the_whole_model(tmp_path):
    _, plain = save_model(tmp_path, "llama", num_hidden_layers=4)
    reader = EndingReader(str(tmp_path), EXACT, depth=3)
    context, endings = reader.encode_context(CONTEXT), list(map(reader.encode_ending, ENDINGS))

    found = reader.hidden_states(context, endings, [1, 3])

    for ending, states in zip(endings, found, strict=True):
        every = plain(torch.tensor([context + ending]), output_hidden_states=True).hidden_states
        expected = torch.stack([every[1][0], every[3][0]], dim=1)[len(context) :]
        assert_close(states, expected, atol=1e-3, rtol=0)


def test_a_story_longer_than_the_models_positions_is_cut_to_fit(tmp_path):
    save_model(tmp_path, "gpt2", n_positions=64)
    reader = EndingReader(str(tmp_path), EXACT)

    context, ending = reader.encode_context(CONTEXT * 50), reader.encode_ending("She won. " * 50)

    assert context == reader.encode_context(f"It began. {CONTEXT * 50}")
    assert len(context) + len(reader.log_probs(context, [ending])[0]) == 64


def test_a_bidirectional_model_is_refused(tmp_path):
    save_model(tmp_path, "roberta")
    with pytest.raises(StoryrayError, match="not a causal language model"):
        EndingReader(str(tmp_path), EXACT)
