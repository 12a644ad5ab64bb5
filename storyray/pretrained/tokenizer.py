"""A pretrained model's tokenizer, as storyray's."""

import re
from typing import Any

import tokenizers
from tokenizers import normalizers

from storyray.data.tokenizer import BorrowedTokenizer, Tokenizer
from storyray.errors import StoryrayError
from storyray.pretrained.generator import Notation
from storyray.pretrained.loading import load_tokenizer

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def borrow_tokenizer(name: str) -> BorrowedTokenizer:
    """It spells each sentence as it would be spelt in the middle of a text."""
    backend = getattr(load_tokenizer(name), "backend_tokenizer", None)
    if backend is None:
        raise StoryrayError(f"{name} has no tokenizer that the `tokenizers` library can run.")
    own = tokenizers.Tokenizer.from_str(backend.to_str())
    own.no_truncation()
    own.no_padding()
    first, second, both = (
        own.encode(text, add_special_tokens=False).ids for text in ("It is.", "So", "It is. So")
    )
    if first + second != both:
        earlier = [] if own.normalizer is None else [own.normalizer]
        own.normalizer = normalizers.Sequence([*earlier, normalizers.Prepend(" ")])
    return BorrowedTokenizer(own.to_str())


def notation_of(name: str, model: Any, tokenizer: Tokenizer) -> Notation:
    theirs, backend = load_tokenizer(name), tokenizer.backend
    marks = [theirs.eos_token_id, theirs.bos_token_id]
    if not (known := [mark for mark in marks if mark is not None]):
        raise StoryrayError(f"{name} cannot be the generator: it has no token that ends a text.")
    size = backend.get_vocab_size()
    if size > (rows := len(model.get_input_embeddings().weight)):
        raise StoryrayError(f"{name} has {size} tokens, and embeddings for only {rows}.")
    texts = backend.decode_batch([[token] for token in range(size)], skip_special_tokens=False)
    markers = {n for n, token in backend.get_added_tokens_decoder().items() if token.special}
    controls = {token for token, text in enumerate(texts) if _CONTROL.search(text)}
    return Notation(size, known[-1], known[0], sorted(markers | controls | set(known)))
