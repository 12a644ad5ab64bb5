"""Only torch is imported up here, so that tests/models also runs on a bare GPU host."""

import functools
import os
from pathlib import Path

import pytest
import torch

from tests import toy

torch.set_num_threads(1)  # the tensors are tiny, and tests run side by side


def pytest_collection_modifyitems(items):
    """Puts the files that start Ray first. They take longest, and would leave a core idle last."""
    with_ray = {item.path for item in items if item.get_closest_marker("ray")}
    items.sort(key=lambda item: item.path not in with_ray)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    """Keeps the notes of trusted reward functions out of the developer's home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # compare at true float32
    return torch.device(request.param)


@pytest.fixture(params=toy.KINDS)
def kind(request):
    """Of generator."""
    return request.param


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    """A folder with a tiny random model of each family, under the family's name."""
    from tests.transformer import save_model

    folder = tmp_path_factory.mktemp("hub")
    for family in ("llama", "gpt2", "bert", "distilbert"):
        save_model(folder / family, family)
    return folder


@pytest.fixture(scope="session")
def corpora():
    if "STORYRAY_TEST_DATA" not in os.environ:
        pytest.skip("STORYRAY_TEST_DATA does not name a folder with the real corpora")
    return Path(os.environ["STORYRAY_TEST_DATA"])


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run on the sample, good enough to copy names. Tests must not change it."""
    from tests.local import TRAINED, train_locally

    return train_locally(tmp_path_factory.mktemp("trained") / "run", *TRAINED)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """An unbroken run of a few steps in one process, which other ways of training must equal."""
    from tests.local import TINY, train_locally

    return train_locally(tmp_path_factory.mktemp("tiny") / "run", *TINY)


@pytest.fixture(scope="session")
def tiny_narrative_run(tmp_path_factory):
    """An unbroken narrative run of a few steps in one process."""
    from tests.local import TINY_NARRATIVE, narrate_locally

    return narrate_locally(tmp_path_factory.mktemp("narrated") / "run", *TINY_NARRATIVE)


@pytest.fixture(scope="session")
def scripts(tmp_path_factory):
    """A folder of generated `.story` and `.gold` files."""
    from tests.scripts import write_scripts

    return write_scripts(tmp_path_factory.mktemp("scripts"))


@pytest.fixture(scope="session")
def narrative_run(tmp_path_factory, scripts):
    """A narrative run that has learned the scripts."""
    from tests.local import narrate_locally
    from tests.scripts import LEARNS

    return narrate_locally(tmp_path_factory.mktemp("teller") / "run", *LEARNS, data=scripts)


@pytest.fixture(scope="session")
def pretrained_run(tmp_path_factory, hub):
    """Finished runs with pretrained parts, each with the overrides that made it. Made on demand."""
    from tests.local import TINY, train_locally, with_pretrained

    mixes = {
        "llama with lora": with_pretrained(hub, "llama", lora=True, encoder=True),
        "gpt2": (*with_pretrained(hub, "gpt2"), "adversarial.credit=stride"),
        "lstm": with_pretrained(hub, encoder=True),
    }

    @functools.cache
    def run(kind):
        overrides = (*TINY, *mixes[kind])
        return train_locally(tmp_path_factory.mktemp("borrowed") / "run", *overrides), overrides

    return run
