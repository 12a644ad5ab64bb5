"""The tokenizers: byte-level BPE, whole words, or a pretrained model's own."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property

import tokenizers
import torch
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers
from torch import Tensor

from storyray.config.data import TokenizerSettings
from storyray.data.canonical_bpe import banned_pairs
from storyray.data.story import printable
from storyray.data.tokens import END, FIRST_WORD, PAD, SPECIAL_TOKENS, START, UNKNOWN

_LETTER = "[^\\W\u3040-\u9fff]"  # Chinese and Japanese have no spaces, so each character is a word
_WORD = rf"<unk>|{_LETTER}+(?:['’]{_LETTER}+)*|\S"
_SPACE = "Ġ"  # how byte-level BPE writes a space
_CONTROL_BYTES = [chr(256 + code) for code in (*range(32), 33)]  # and bytes 0 to 31 and 127


def words_of(text: str) -> list[str]:
    """Returns lower-cased words and punctuation marks, the unit in which tokenizers compare."""
    return re.findall(_WORD, text.lower())


def words_predicted(sentence: str) -> int:
    """Returns the divisor of a per-word metric: the sentence's words, plus one for its end."""
    return len(words_of(sentence)) + 1


class Tokenizer:
    """A tokenizer trained on the run's stories. No text ever encodes to PAD, START or END."""

    def __init__(self, serialized: str) -> None:
        self.serialized = serialized
        self.backend = tokenizers.Tokenizer.from_str(serialized)
        self._is_bpe = isinstance(self.backend.model, models.BPE)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.serialized,)

    def __deepcopy__(self, memo: object) -> "Tokenizer":
        return self  # it never changes, and a large one takes long to parse

    @classmethod
    def train(cls, texts: Iterable[Sequence[str]], settings: TokenizerSettings) -> "Tokenizer":
        """Learns a vocabulary from batches of sentences."""
        train = _train_bpe if settings.kind == "subwords" else _train_words
        return cls(train(texts, settings.size).to_str())

    def __len__(self) -> int:
        return int(self.backend.get_vocab_size())

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        """Returns the tokens of each sentence, followed by END."""
        return [[*encoded.ids, END] for encoded in self.backend.encode_batch_fast(sentences)]

    def decode(self, tokens: Iterable[int]) -> str:
        text = self.backend.decode([t for t in tokens if t > END])
        return printable(text if self._is_bpe else re.sub(r" (?=[.,!?;:])", "", text))

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Returns the text that each token adds. A character of several tokens goes to the last."""
        whole, pieces, shown = self.decode(tokens), [], 0
        for count in range(1, len(tokens) + 1):
            so_far = self.decode(tokens[:count])
            pieces.append(so_far[shown:] if whole.startswith(so_far) else "")
            shown += len(pieces[-1])
        return pieces

    @cached_property
    def banned(self) -> Tensor:
        """A table that is true at [a, b] if token b may not follow a.

        It rules out special tokens, empty endings and non-canonical BPE. It has columns only for
        the lowest ids, since no other token is ever banned. It is only for a vocabulary that
        `train` learned: a pretrained generator gets its bans from `as_policy`.
        """
        if self._is_bpe:
            model = json.loads(self.serialized)["model"]
            ids = model["vocab"]
            merges = [(ids[left], ids[right], ids[left + right]) for left, right in model["merges"]]
            inner = sum(not token.startswith(_SPACE) for token in ids)
            table = torch.from_numpy(banned_pairs(merges, len(ids), inner))
            table[:, [UNKNOWN, *(ids[byte] for byte in _CONTROL_BYTES)]] = True
            table[ids[_SPACE], END] = True
            table[START] = True  # a sentence opens with the start of a word
        else:
            # <unk> stays: were it only in human endings, the discriminator would need nothing else.
            table = torch.zeros(len(self), FIRST_WORD, dtype=torch.bool)
        table[:, [PAD, START]] = True
        table[START, END] = True
        table[END] = table[START]
        return table


class PretrainedTokenizer(Tokenizer):
    """A pretrained model's tokenizer, with its ids moved up by FIRST_WORD."""

    def __init__(self, serialized: str) -> None:
        super().__init__(serialized)
        self.backend.encode_special_tokens = True  # in a story, "<|endoftext|>" is only text

    def __len__(self) -> int:
        return super().__len__() + FIRST_WORD

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        batch = self.backend.encode_batch_fast(sentences, add_special_tokens=False)
        return [[*(token + FIRST_WORD for token in encoded.ids), END] for encoded in batch]

    def decode(self, tokens: Iterable[int]) -> str:
        return printable(self.backend.decode([t - FIRST_WORD for t in tokens if t >= FIRST_WORD]))


def read_tokenizer(serialized: str) -> Tokenizer:
    """Loads a tokenizer of either kind. Only our own begins with SPECIAL_TOKENS."""
    tokenizer = Tokenizer(serialized)
    first = tuple(map(tokenizer.backend.id_to_token, range(FIRST_WORD)))
    return tokenizer if first == SPECIAL_TOKENS else PretrainedTokenizer(serialized)


def _train_words(texts: Iterable[Sequence[str]], size: int) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(models.WordLevel(unk_token=SPECIAL_TOKENS[UNKNOWN]))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_WORD), "removed", invert=True)
    trainer = trainers.WordLevelTrainer(vocab_size=size - len(SPECIAL_TOKENS), show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    ranks = tokenizer.get_vocab()
    ids = _assign_ids(sorted(ranks, key=ranks.__getitem__))
    tokenizer.model = models.WordLevel(ids, unk_token=SPECIAL_TOKENS[UNKNOWN])
    return tokenizer


def _train_bpe(texts: Iterable[Sequence[str]], size: int) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Prepend(" ")  # a name is the same token wherever it stands
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=size - len(SPECIAL_TOKENS),
        min_frequency=2,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    # Only a token that continues a word can be banned, so those come first.
    ids = _assign_ids(
        sorted(model["vocab"], key=lambda t: (t.startswith(_SPACE), model["vocab"][t]))
    )
    tokenizer.model = models.BPE(ids, [tuple(merge) for merge in model["merges"]])
    # Training kept letters and punctuation apart. Encoding splits at spaces alone, so that the
    # merges decide everything and `banned_pairs` is exact.
    at_spaces = pre_tokenizers.Split(" ", "merged_with_next")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([at_spaces, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _assign_ids(tokens: Sequence[str]) -> dict[str, int]:
    return {token: id_ for id_, token in enumerate(dict.fromkeys([*SPECIAL_TOKENS, *tokens]))}
