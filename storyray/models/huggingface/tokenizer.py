"""A pretrained model's tokenizer, as storyray's."""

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
    """The model's tokenizer, set to spell each sentence as it would in the middle of a text."""
    backend = getattr(load_tokenizer(name), "backend_tokenizer", None)
    if backend is None:
        raise StoryrayError(f"{name} has no tokenizer that the `tokenizers` library can run.")
    described = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    for added in described["added_tokens"]:
        # A marker such as <think> is often not flagged as special. The flag keeps it from being
        # read in a story or written in an ending.
        pieces = [piece.id for piece in backend.model.tokenize(added["content"])]
        added["special"] |= pieces != [added["id"]]
    own = tokenizers.Tokenizer.from_str(json.dumps(described))
    theirs, space = [] if own.normalizer is None else [own.normalizer], normalizers.Prepend(" ")
    # Gemma's normalizer must see the space, to turn it into "▁". Another's may strip it.
    for steps in (theirs, [space, *theirs], [*theirs, space]):
        own.normalizer = normalizers.Sequence(steps)
        first, second, both = (
            own.encode(text, add_special_tokens=False).ids for text in ("It is.", "So", "It is. So")
        )
        if first + second == both:
            return PretrainedTokenizer(own.to_str())
    raise StoryrayError(
        f"The tokenizer of {name} cannot spell sentences one at a time. Choose another model."
    )


def find_special_tokens(name: str, model: Any, tokenizer: Tokenizer) -> SpecialTokens:
    theirs, backend = load_tokenizer(name), tokenizer.backend
    marks = [theirs.eos_token_id, theirs.bos_token_id]
    if not (known := [mark for mark in marks if mark is not None]):
        raise StoryrayError(
            f"{name} cannot be the generator: it has no token that ends a text. Choose a causal "
            "language model."
        )
    require_embeddings(name, theirs, model, *known)
    size = backend.get_vocab_size()
    texts = backend.decode_batch([[token] for token in range(size)], skip_special_tokens=False)
    markers = {n for n, token in backend.get_added_tokens_decoder().items() if token.special}
    controls = {token for token, text in enumerate(texts) if _CONTROL.search(text)}
    return SpecialTokens(size, known[-1], known[0], sorted(markers | controls | set(known)))
