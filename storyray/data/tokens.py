"""The special tokens, and the layout of contexts and endings as tensors.

A context is START and then its sentences, each closed by END. An ending is its words and then END,
unless it was cut at the length limit, and a decoder is given START to begin it. Both are padded on
the right with PAD.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

PAD, START, END, UNKNOWN = range(4)
SPECIAL_TOKENS = ("<pad>", "<start>", "<end>", "<unk>")
FIRST_WORD = len(SPECIAL_TOKENS)
"""A pretrained tokenizer's ids are moved up by this much, to make room for the special tokens."""


def is_word(tokens: Tensor) -> Tensor:
    """Returns a mask of the tokens that are text, and not PAD, START or END."""
    return tokens > END


def previous_tokens(tokens: Tensor) -> Tensor:
    """Shifts the tokens right along the last axis, and puts START first."""
    return F.pad(tokens[..., :-1], (1, 0), value=START)


def without_context(contexts: Tensor) -> Tensor:
    """Returns contexts with no sentences, under which a generator gives p(ending)."""
    return contexts[:, :1]


def positions_after(first: Tensor, count: int) -> Tensor:
    """Returns the `count` positions after the last token of each row, as [B, count]."""
    return (first != PAD).sum(1, keepdim=True) + torch.arange(count, device=first.device)


def join(first: Tensor, second: Tensor) -> Tensor:
    """Concatenates each row of `first` with that of `second`, with no padding between them."""
    width = second.shape[1]
    return F.pad(first, (0, width), value=PAD).scatter(1, positions_after(first, width), second)


def as_one_text(contexts: Tensor, endings: Tensor) -> Tensor:
    """Joins contexts and endings into targets with no context. START still precedes the ending."""
    stories = join(contexts[:, 1:], F.pad(endings, (1, 0), value=START))
    return stories[:, : int((stories != PAD).sum(1).max())]


def pad_after_end(tokens: Tensor) -> Tensor:
    """Replaces whatever follows the first END along the last axis with PAD."""
    ended = (previous_tokens(tokens) == END).cumsum(-1) > 0
    return tokens.masked_fill(ended, PAD)


def pad_to_multiple(tokens: Tensor, multiple: int) -> Tensor:
    """Pads the last axis to a multiple, so that batches fall into few shapes."""
    return F.pad(tokens, (0, -tokens.shape[-1] % multiple), value=PAD)


def prefix_owners(tokens: Tensor) -> Tensor:
    """Returns, for each cell of `tokens` [N, L], the one row that stands for all with its prefix.

    Work on a prefix can then be done once, in the cell whose owner is its own row.
    """
    distinct, inverse = tokens.unique(dim=0, return_inverse=True)  # sorted, so prefixes are in runs
    differs = F.pad((distinct[1:] != distinct[:-1]).cummax(1).values, (0, 0, 1, 0), value=True)
    rows = torch.arange(len(tokens), device=tokens.device)
    run_starts = (rows[: len(distinct), None] * differs).cummax(0).values
    first = rows[: len(distinct)].scatter_reduce(0, inverse, rows, "amin", include_self=False)
    return first[run_starts[inverse]]


def split_sentences(contexts: Tensor) -> Tensor:
    """Splits contexts [B, S] into the words of each sentence, [B, sentences, words]."""
    words = is_word(contexts)
    sentence = (contexts == END).cumsum(1)
    column = torch.arange(contexts.shape[1], device=contexts.device)
    position = column - torch.where(words, -1, column).cummax(1).values - 1
    rows, columns = words.nonzero(as_tuple=True)
    shape = (len(contexts), max(int(sentence.max()), 1), max(int(position.max()) + 1, 1))
    sentences = contexts.new_full(shape, PAD)
    sentences[rows, sentence[rows, columns], position[rows, columns]] = contexts[rows, columns]
    return sentences
