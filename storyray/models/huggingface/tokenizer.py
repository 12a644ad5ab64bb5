"""Adapts a pretrained model's tokenizer, and finds its special tokens."""

import json
import re
from typing import Any

import tokenizers
from tokenizers import normalizers

from storyray.data.tokenizer import PretrainedTokenizer, Tokenizer
from storyray.errors import StoryrayError
from storyray.models.huggingface.generator import SpecialTokens
from storyray.models.huggingface.loading import load_tokenizer, require_embeddings

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def load_pretrained_tokenizer(name: str) -> PretrainedTokenizer:
    """Loads a tokenizer that encodes each sentence as it would in the middle of a text."""
    backend = getattr(load_tokenizer(name), "backend_tokenizer", None)
    if backend is None:
        raise StoryrayError(f"{name} has no tokenizer that the `tokenizers` library can run.")
    spec = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    for added in spec["added_tokens"]:
        # A marker such as <think> is often not flagged as special. The flag keeps it from being
        # read in a story or written in an ending.
        pieces = [piece.id for piece in backend.model.tokenize(added["content"])]
        added["special"] |= pieces != [added["id"]]
    fixed = tokenizers.Tokenizer.from_str(json.dumps(spec))
    original, space = [fixed.normalizer] if fixed.normalizer else [], normalizers.Prepend(" ")
    # Gemma's normalizer must see the space, to turn it into "▁". Another's may strip it.
    for steps in (original, [space, *original], [*original, space]):
        fixed.normalizer = normalizers.Sequence(steps)
        first, second, both = (
            fixed.encode(text, add_special_tokens=False).ids
            for text in ("It is.", "So", "It is. So")
        )
        if first + second == both:
            return PretrainedTokenizer(fixed.to_str())
    raise StoryrayError(
        f"The tokenizer of {name} cannot spell sentences one at a time. Choose another model."
    )


def find_special_tokens(name: str, model: Any, tokenizer: Tokenizer) -> SpecialTokens:
    loaded, backend = load_tokenizer(name), tokenizer.backend
    ends = [token for token in (loaded.eos_token_id, loaded.bos_token_id) if token is not None]
    if not ends:
        raise StoryrayError(
            f"{name} cannot be the generator: it has no token that ends a text. Choose a causal "
            "language model."
        )
    require_embeddings(name, loaded, model, *ends)
    size = backend.get_vocab_size()
    texts = backend.decode_batch([[token] for token in range(size)], skip_special_tokens=False)
    markers = {n for n, token in backend.get_added_tokens_decoder().items() if token.special}
    controls = {token for token, text in enumerate(texts) if _CONTROL.search(text)}
    return SpecialTokens(size, ends[-1], ends[0], sorted(markers | controls | set(ends)))
