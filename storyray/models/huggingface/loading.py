"""Loads models from the Hub, a folder or a run, without running their code or unpickling."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import find_adapter_config_file

from storyray.errors import StoryrayError

CAUSAL = "AutoModelForCausalLM"
ENCODER = "AutoModel"
CLASSIFIER = "AutoModelForSequenceClassification"
_WANTED = {
    CAUSAL: "a causal language model, such as HuggingFaceTB/SmolLM2-135M",
    ENCODER: "a sentence encoder, such as sentence-transformers/all-MiniLM-L6-v2",
    CLASSIFIER: "a model for sequence classification",
}

# A configuration could otherwise name kernels on the Hub as its attention.
_NO_REMOTE_CODE: dict[str, Any] = {"trust_remote_code": False, "attn_implementation": "eager"}


@contextmanager
def quietly() -> Iterator[None]:
    """Silences `transformers`. `load_model` checks what it warns of, such as missing weights."""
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
    """Turns the libraries' failures to load `name` into one StoryrayError."""
    try:
        with quietly():
            yield
    except (ImportError, OSError, SafetensorError, StrictDataclassError, ValueError) as error:
        cause = " ".join(str(error).strip().split("\n\n")[0].split())
        if "trust_remote_code" in str(error):
            cause = "it brings its own code, which storyray never runs."
        elif "Repo id" in cause or "not a valid model identifier" in cause:
            cause = "it is neither a folder nor a model on the Hub that this machine may read."
        raise StoryrayError(f"Cannot load {name}: {cause}") from None


def load_config(name: str, kind: str, revision: str | None = None) -> Any:
    """Loads a model's configuration, and refuses a model that is not of this `kind`."""
    with _loading(name):
        if find_adapter_config_file(name, revision=revision):
            raise ValueError(
                "it is an adapter, and not a whole model. Merge it into its base model with PEFT's "
                "`merge_and_unload`, save that in a folder, and give the folder."
            )
        config = transformers.AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )
    # A classifier such as BART's has a decoder, and needs no input for it.
    seq2seq = config.is_encoder_decoder and kind != CLASSIFIER
    if seq2seq or type(config) not in getattr(transformers, kind)._model_mapping:
        what = "an encoder-decoder model" if seq2seq else "a model"
        raise StoryrayError(
            f"{name} is {what} of the {config.model_type} family. Choose {_WANTED[kind]}."
        )
    return config


def load_tokenizer(name: str) -> Any:
    with _loading(name):
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_model(name: str, kind: str, revision: str | None = None, device: str = "cpu") -> Any:
    """Loads a frozen model in float32. The `meta` device checks its files and takes no memory.

    It stays in evaluation mode, since its dropout would draw from torch's own generator, and no
    run could be repeated.
    """
    config = load_config(name, kind, revision)
    with _loading(name):
        _require_safetensors(name, config, revision)
        model, info = getattr(transformers, kind).from_pretrained(
            name,
            revision=revision,
            dtype=torch.float32,
            device_map=None if device == "cpu" else device,
            use_safetensors=True,
            ignore_mismatched_sizes=True,  # so that they are reported, and refused below
            output_loading_info=True,
            **_NO_REMOTE_CODE,
        )
    if missing := sorted(key for key in info["missing_keys"] if not key.startswith("pooler.")):
        raise StoryrayError(
            f"{name} is another kind of model: as {type(model).__name__}, it would have random "
            f"weights for {missing[0]}. Choose {_WANTED[kind]}."
        )
    if info["mismatched_keys"]:
        raise StoryrayError(
            f"Cannot load {name}: {min(info['mismatched_keys'])[0]} does not have the shape that "
            "its config.json gives. Save the model again."
        )
    return model.eval().requires_grad_(False)


def _require_safetensors(name: str, config: Any, revision: str | None) -> None:
    """Refuses pickles, including those that a config or an index names, which `use_safetensors`
    would let through."""
    find = partial(
        cached_file,
        name,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    named = [custom] if (custom := getattr(config, "transformers_weights", None)) else []
    if index := find(SAFE_WEIGHTS_INDEX_NAME):
        named += json.loads(Path(index).read_bytes()).get("weight_map", {}).values()
    if others := [file for file in named if not str(file).endswith(".safetensors")]:
        raise ValueError(f"its weights are in {others[0]}, which is not safetensors.")
    if not (named or find(SAFE_WEIGHTS_NAME, _raise_exceptions_for_connection_errors=True)):
        raise ValueError(
            "it has no safetensors weights, and a pickled .bin file can run code. If you trust "
            "it, load it with `transformers`, call `save_pretrained`, and give that folder."
        )


def require_embeddings(name: str, tokenizer: Any, model: Any, *used: int | None) -> None:
    """Refuses a tokenizer that gives, or has been `used` for, a token that the model lacks.

    Other special tokens need no embedding, since text is never read as one.
    """
    rows = len(model.get_input_embeddings().weight)
    special = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
    needed = (set(range(rows, len(tokenizer))) - special) | {id_ for id_ in used if id_}
    if lacking := [id_ for id_ in needed if id_ >= rows]:
        raise StoryrayError(
            f"{name} has no embedding for its token "
            f"{tokenizer.convert_ids_to_tokens(min(lacking))!r}: it has {len(tokenizer)} tokens, "
            f"and embeddings for only {rows}. Call the model's `resize_token_embeddings`, and save "
            "it again."
        )


def max_positions(config: Any) -> int:
    """Returns the model's context length."""
    text = config.get_text_config()
    limits = (getattr(text, key, None) for key in ("max_position_embeddings", "max_seq_len"))
    return next(filter(None, limits), 2**20)


def cached_revision(name: str) -> str | None:
    """Returns the commit of a Hub model that has just been loaded, or None for a folder."""
    file = None if Path(name).is_dir() else try_to_load_from_cache(name, "config.json")
    return Path(file).parent.name if isinstance(file, str) else None


def serialize_config(model: Any) -> dict[str, Any]:
    return _sanitized(json.loads(model.config.to_json_string(use_diff=False)))


def _sanitized(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the model's path, and every key that could name code to run."""
    return {k: v for k, v in config.items() if not (k.startswith("_") or "_implementation" in k)}


def blank_model(config: Mapping[str, Any], kind: str) -> Any:
    """Builds a frozen model with random weights from the output of `serialize_config`."""
    with _loading("the run's model"), torch.random.fork_rng(devices=[]):
        # JSON has no infinity, so `transformers` writes it as {"__float__": "Infinity"}.
        values = json.loads(
            json.dumps(_sanitized(config)),
            object_hook=lambda part: float(part["__float__"]) if "__float__" in part else part,
        )
        built = transformers.AutoConfig.for_model(**values)
        model = getattr(transformers, kind).from_config(
            built, dtype=torch.float32, **_NO_REMOTE_CODE
        )
    return model.eval().requires_grad_(False)
