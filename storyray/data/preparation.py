"""Turns DATA into the tokenised training, validation and test sets of a run."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from storyray.config.data import CorpusSettings, DataSettings
from storyray.data.corpus import Corpus, HeldOut, Splits
from storyray.data.reading import read_whole_stories
from storyray.data.rules import CURRENT_RULES, RULES
from storyray.data.seen_sentences import SeenSentences
from storyray.data.splitting import SPLITS, TRAINING
from storyray.data.story import Story
from storyray.data.tokenizer import Tokenizer
from storyray.data.word_vectors import WordSpace
from storyray.errors import StoryrayError
from storyray.storage import StoragePath, public_name, writing

_BATCH_SIZE = 2000


@dataclass(frozen=True)
class Stories:
    """Checked stories in a memory-mapped table, each assigned to a split."""

    table: Any  # a datasets.Dataset
    fingerprint: str
    """A hash of the stories as read, which does not depend on the format of their file."""
    split: NDArray[np.int64]  # each story's index into SPLITS
    capped: bool

    def __len__(self) -> int:
        return len(self.split)

    @property
    def summary(self) -> str:
        validation, test, training, *spare = np.bincount(self.split)
        capped = " (the first of the data: data.max_stories)" if self.capped else ""
        spared = f" {sum(spare)} more share a held-out context, and are set aside." if spare else ""
        return (
            f"{len(self)} stories{capped}: {training} to train on, {validation} for validation "
            f"and {test} for test.{spared}"
        )

    def training_sentences(self) -> Iterator[list[str]]:
        return ([sentence for story in batch for sentence in story] for batch in self._training())

    def describe(self) -> tuple[WordSpace, SeenSentences]:
        """Returns the word vectors and the sentence hashes that evaluation needs."""
        space = WordSpace.learn(chain.from_iterable(self._training()))
        return space, SeenSentences.of(chain.from_iterable(self.training_sentences()))

    def part(self, split: str) -> list[list[str]]:
        """Returns the stories of one of SPLITS."""
        return list(self.table[np.flatnonzero(self.split == SPLITS.index(split))]["sentences"])

    def encode(self, tokenizer: Tokenizer) -> Splits:
        validation, test = (
            HeldOut.encode(self.part(split), tokenizer) for split in ("validation", "test")
        )
        return Splits(Corpus.encode(self._training(), tokenizer), validation, test)

    def _training(self) -> Iterator[list[list[str]]]:
        for start in range(0, len(self), _BATCH_SIZE):
            batch = self.table[start : start + _BATCH_SIZE]["sentences"]
            yield list(compress(batch, self.split[start : start + _BATCH_SIZE] == TRAINING))


@contextmanager
def load_stories(
    data: str | StoragePath, settings: DataSettings | CorpusSettings, rules: int = CURRENT_RULES
) -> Iterator[Stories]:
    """Reads DATA once into a scratch table. No cache outlives it, so none can be stale."""
    import datasets
    import pyarrow as pa

    schema = pa.schema([("sentences", pa.list_(pa.string())), ("topic", pa.string())])
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory(prefix="storyray-", ignore_cleanup_errors=True) as scratch:
        path = str(Path(scratch, "stories.arrow"))
        offered = _training_stories(data, settings.max_stories and settings.max_stories + 1, rules)
        stories = islice(offered, settings.max_stories)
        with writing(Path(path)), pa.ipc.new_stream(path, schema) as writer:
            while batch := list(islice(stories, _BATCH_SIZE)):
                columns = [story.sentences for story in batch], [story.topic for story in batch]
                writer.write_batch(pa.record_batch(list(columns), schema=schema))
                for story in batch:
                    text = "\n".join(story.sentences)
                    digest.update(f"{text}\n\n".encode())
        capped = bool(list(offered))  # which also lets the readers count what they left out
        table = datasets.Dataset.from_file(path)
        texts = chain.from_iterable(batch["sentences"] for batch in table.iter(_BATCH_SIZE))
        split = RULES[rules].split_stories(texts, settings.held_out, public_name(data))
        yield Stories(table, digest.hexdigest(), split, capped)


def _training_stories(data: str | StoragePath, limit: int | None, rules: int) -> Iterator[Story]:
    for story in read_whole_stories(data, limit, rules):
        if story.candidates:
            raise StoryrayError(
                f"{story.origin}: this is a Story Cloze item. Those are for evaluation, and a "
                "model trained on them could not be evaluated. Train on whole stories."
            )
        yield story
