"""Models from the Hub, a folder or a run. None of their code is run, and nothing is unpickled."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import find_adapter_config_file

from storyray.errors import StoryrayError

CAUSAL, ENCODER, CLASSIFIER = (
    "AutoModelForCausalLM",
    "AutoModel",
    "AutoModelForSequenceClassification",
)

# A configuration could otherwise name kernels on the Hub as its attention.
_OWN_CODE: dict[str, Any] = {"trust_remote_code": False, "attn_implementation": "eager"}


@contextmanager
def quietly() -> Iterator[None]:
    """What `transformers` would warn of, such as weights that it lacks, is checked here."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        with quietly():
            yield
    except (ImportError, OSError, SafetensorError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        if "trust_remote_code" in str(error):
            cause = "it brings its own code, which storyray never runs."
        elif "Repo id" in cause or "not a valid model identifier" in cause:
            cause = "it is neither a folder nor a model on the Hub that this machine may read."
        raise StoryrayError(f"Cannot load {name}: {cause}") from None


def load_tokenizer(name: str) -> Any:
    with _loading(name):
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_model(name: str, kind: str, revision: str | None = None) -> Any:
    """Frozen, in float32, on the CPU. It stays in evaluation mode, since its dropout would draw
    from torch's own generator, and no run could be repeated."""
    with _loading(name):
        _require_no_pickle(name, revision)
        model, found = getattr(transformers, kind).from_pretrained(
            name,
            revision=revision,
            dtype=torch.float32,
            use_safetensors=True,
            output_loading_info=True,
            **_OWN_CODE,
        )
    if missing := sorted(key for key in found["missing_keys"] if not key.startswith("pooler.")):
        raise StoryrayError(
            f"{name} is another kind of model: as {type(model).__name__}, it would have random "
            f"weights for {missing[0]}."
        )
    return model.eval().requires_grad_(False)


def _require_no_pickle(name: str, revision: str | None) -> None:
    """`use_safetensors` governs the usual names alone. These three can each name another file."""
    if find_adapter_config_file(name, revision=revision):
        raise ValueError("it is an adapter, whose weights may be a pickle. Merge it first.")
    config = transformers.AutoConfig.from_pretrained(
        name, revision=revision, trust_remote_code=False
    )
    index = cached_file(
        name,
        SAFE_WEIGHTS_INDEX_NAME,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    named = [getattr(config, "transformers_weights", None)]
    named += json.loads(Path(index).read_bytes()).get("weight_map", {}).values() if index else []
    if others := [file for file in named if file and not str(file).endswith(".safetensors")]:
        raise ValueError(f"its weights are in {others[0]}, which is not safetensors.")


def revision_of(name: str) -> str | None:
    """The commit of a Hub model that has just been loaded. A folder has none."""
    file = None if Path(name).is_dir() else try_to_load_from_cache(name, "config.json")
    return Path(file).parent.name if isinstance(file, str) else None


def config_of(model: Any) -> dict[str, Any]:
    return _plain(json.loads(model.config.to_json_string(use_diff=False)))


def _plain(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without where the model lay, and whatever could name code to run."""
    return {k: v for k, v in config.items() if not (k.startswith("_") or "_implementation" in k)}


def blank_model(config: Mapping[str, Any], kind: str) -> Any:
    """As `load_model`, from the output of `config_of`, for weights that a run holds."""
    with _loading("the run's model"), torch.random.fork_rng(devices=[]):
        built = transformers.AutoConfig.for_model(**_plain(config))
        model = getattr(transformers, kind).from_config(built, dtype=torch.float32, **_OWN_CODE)
    return model.eval().requires_grad_(False)
