"""Text to tokens and back."""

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
    """Lower-cased words and punctuation marks: the unit in which different tokenizers compare."""
    return re.findall(_WORD, text.lower())


def words_predicted(sentence: str) -> int:
    """What a figure for each word divides by: the sentence's words, and its end as one more."""
    return len(words_of(sentence)) + 1


class Tokenizer:
    """Special tokens are plain entries of the vocabulary, so no text can be mistaken for one."""

    def __init__(self, serialized: str) -> None:
        self.serialized = serialized
        self.backend = tokenizers.Tokenizer.from_str(serialized)
        self._spells = isinstance(self.backend.model, models.BPE)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.serialized,)

    def __deepcopy__(self, memo: object) -> "Tokenizer":
        return self  # it never changes, and a large one takes long to parse

    @classmethod
    def train(cls, texts: Iterable[Sequence[str]], settings: TokenizerSettings) -> "Tokenizer":
        """Learns a vocabulary from batches of sentences."""
        learn = _learn_subwords if settings.kind == "subwords" else _learn_words
        return cls(learn(texts, settings.size).to_str())

    def __len__(self) -> int:
        return int(self.backend.get_vocab_size())

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        """The tokens of each sentence, closed by END."""
        return [[*encoded.ids, END] for encoded in self.backend.encode_batch_fast(sentences)]

    def decode(self, tokens: Iterable[int]) -> str:
        text = self.backend.decode([t for t in tokens if t > END])
        return printable(text if self._spells else re.sub(r" (?=[.,!?;:])", "", text))

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """What each token adds to the text. A character of several tokens goes to the last."""
        whole, pieces, shown = self.decode(tokens), [], 0
        for count in range(1, len(tokens) + 1):
            so_far = self.decode(tokens[:count])
            pieces.append(so_far[shown:] if whole.startswith(so_far) else "")
            shown += len(pieces[-1])
        return pieces

    @cached_property
    def banned(self) -> Tensor:
        """The table for `Policy`: no markers, no empty ending, and one spelling of a text."""
        if self._spells:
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
        return _without_markers(table)


class PretrainedTokenizer(Tokenizer):
    """A pretrained model's, with its ids moved up by FIRST_WORD."""

    def __init__(self, serialized: str) -> None:
        super().__init__(serialized)
        self.backend.encode_special_tokens = True  # in a story, "<|endoftext|>" is only text

    def __len__(self) -> int:
        return super().__len__() + FIRST_WORD

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        every = self.backend.encode_batch_fast(sentences, add_special_tokens=False)
        return [[*(token + FIRST_WORD for token in encoded.ids), END] for encoded in every]

    def decode(self, tokens: Iterable[int]) -> str:
        return printable(self.backend.decode([t - FIRST_WORD for t in tokens if t >= FIRST_WORD]))

    @cached_property
    def banned(self) -> Tensor:
        return pretrained_bans(len(self))


def read_tokenizer(serialized: str) -> Tokenizer:
    """Of either kind. Only one that storyray learned begins with its special tokens."""
    tokenizer = Tokenizer(serialized)
    first = tuple(map(tokenizer.backend.id_to_token, range(FIRST_WORD)))
    return tokenizer if first == SPECIAL_TOKENS else PretrainedTokenizer(serialized)


def pretrained_bans(vocabulary: int) -> Tensor:
    """Any spelling is allowed, since a pretrained generator's discriminator reads text."""
    table = torch.zeros(vocabulary, FIRST_WORD, dtype=torch.bool)
    table[:, UNKNOWN] = True
    return _without_markers(table)


def _without_markers(table: Tensor) -> Tensor:
    table[:, [PAD, START]] = True
    table[START, END] = True
    table[END] = table[START]
    return table


def _learn_words(texts: Iterable[Sequence[str]], size: int) -> tokenizers.Tokenizer:
    learner = tokenizers.Tokenizer(models.WordLevel(unk_token=SPECIAL_TOKENS[UNKNOWN]))
    learner.normalizer = normalizers.Lowercase()
    learner.pre_tokenizer = pre_tokenizers.Split(Regex(_WORD), "removed", invert=True)
    trainer = trainers.WordLevelTrainer(vocab_size=size - len(SPECIAL_TOKENS), show_progress=False)
    learner.train_from_iterator(texts, trainer)
    trainable = learner.get_vocab()
    ids = _numbered(sorted(trainable, key=trainable.__getitem__))
    learner.model = models.WordLevel(ids, unk_token=SPECIAL_TOKENS[UNKNOWN])
    return learner


def _learn_subwords(texts: Iterable[Sequence[str]], size: int) -> tokenizers.Tokenizer:
    learner = tokenizers.Tokenizer(models.BPE())
    learner.normalizer = normalizers.Prepend(" ")  # a name is the same token wherever it stands
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=size - len(SPECIAL_TOKENS),
        min_frequency=2,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    learner.train_from_iterator(texts, trainer)
    model = json.loads(learner.to_str())["model"]
    # Only a token that continues a word can be banned, so those come first.
    ids = _numbered(sorted(model["vocab"], key=lambda t: (t.startswith(_SPACE), model["vocab"][t])))
    learner.model = models.BPE(ids, [tuple(merge) for merge in model["merges"]])
    # Learning kept letters and punctuation apart. Encoding splits at spaces alone, so that the
    # merges decide everything and `banned_pairs` is exact.
    learner.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(" ", "merged_with_next"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    learner.decoder = decoders.ByteLevel()
    return learner


def _numbered(tokens: Sequence[str]) -> dict[str, int]:
    return {token: id_ for id_, token in enumerate(dict.fromkeys([*SPECIAL_TOKENS, *tokens]))}
