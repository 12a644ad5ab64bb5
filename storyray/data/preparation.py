"""Turns DATA into the tokenised training, validation and test sets of a run."""

import hashlib
import json
import math
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from storyray.config.data import CorpusSettings, DataSettings
from storyray.data.corpus import Corpus, HeldOut, Splits
from storyray.data.first_version import split_by_whole_story
from storyray.data.reading import first_stories, read_whole_stories
from storyray.data.rules import CURRENT_RULES
from storyray.data.seen_sentences import SeenSentences
from storyray.data.sentences import joined
from storyray.data.sources import Data, name_of
from storyray.data.splitting import SPLITS, TEST, TRAINING, VALIDATION, split_by_context
from storyray.data.story import Story
from storyray.data.tokenizer import Tokenizer
from storyray.data.word_vectors import WordSpace
from storyray.errors import StoryrayError
from storyray.storage import StoragePath, writing

_SHOWN_CHARACTERS = 400
_BATCH_SIZE = 2000


@dataclass(frozen=True)
class Stories:
    """Checked stories in a memory-mapped table, each assigned to a split."""

    table: Any  # a datasets.Dataset
    source: str
    fingerprint: str
    """A hash of the stories as read, which does not depend on the format of their file."""
    split: NDArray[np.int64]  # each story's index into SPLITS
    rules: int
    capped: bool
    own_splits: Sequence[str]
    """The held-out sets that came with the data."""

    def __len__(self) -> int:
        return len(self.split)

    @property
    def summary(self) -> str:
        validation, test, training, *spare = np.bincount(self.split)
        capped = " (the first of the data: data.max_stories)" if self.capped else ""
        own = f" The {' and '.join(self.own_splits)} stories are the data's own." * bool(
            self.own_splits
        )
        reason = "share a held-out context" + " or are beyond data.held_out" * bool(own)
        spared = f" {sum(spare)} more {reason}, and are set aside." if spare else ""
        return (
            f"{len(self)} stories{capped}: {training} to train on, {validation} for validation "
            f"and {test} for test.{own}{spared}"
        )

    @property
    def example(self) -> str:
        """The first training story, so that a misreading shows before any time is spent."""
        *sentences, ending = self.table[int(np.argmax(self.split == TRAINING))]["sentences"]
        context, half = joined(sentences), _SHOWN_CHARACTERS // 2
        if len(context) > _SHOWN_CHARACTERS:
            context = f"{context[:half]} […] {context[-half:]}"
        return f"A story as it was read:\n  context: {context}\n  ending:  {ending}"

    def other_columns(self, split: str) -> list[dict[str, Any]]:
        """Returns the other columns of each story in `split`, if they were loaded."""
        rows = self.table[np.flatnonzero(self.split == SPLITS.index(split))]["columns"]
        return [json.loads(row or "{}") for row in rows]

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
        table = self.table.select_columns("sentences")
        for start in range(0, len(self), _BATCH_SIZE):
            batch = table[start : start + _BATCH_SIZE]["sentences"]
            yield list(compress(batch, self.split[start : start + _BATCH_SIZE] == TRAINING))


@dataclass(frozen=True)
class SavedStories:
    """A `Stories.table` in a Parquet file. No setting applies to it a second time."""

    path: StoragePath

    def __str__(self) -> str:
        return str(self.path)


@contextmanager
def load_stories(
    data: Data | SavedStories,
    settings: DataSettings | CorpusSettings,
    rules: int = CURRENT_RULES,
    keep_columns: bool = False,
) -> Iterator[Stories]:
    """Reads DATA once into a scratch table. No cache outlives it, so none can be stale."""
    import datasets

    digest, given, counts = hashlib.sha256(), array("b"), Counter[str]()
    if isinstance(data, SavedStories):
        name, stories = str(data), _saved(data.path)
    else:
        name, stream = name_of(data), settings.max_stories is not None
        read = read_whole_stories(data, settings, rules, stream=stream, keep_columns=keep_columns)
        stories = _without_cloze_items(first_stories(read, settings.max_stories, counts))

    def noted(story: Story) -> Sequence[str]:
        side = "" if story.split == "training" else story.split
        given.append(SPLITS.index(side) if side else TRAINING)
        digest.update("\n".join((*story.sentences, side, "")).encode())
        return story.sentences

    with tempfile.TemporaryDirectory(prefix="storyray-", ignore_cleanup_errors=True) as scratch:
        path = Path(scratch, "stories.arrow")
        sentences = map(noted, _written(stories, path))
        if rules == 1:
            split = split_by_whole_story(sentences, settings.held_out)
        else:
            split = split_by_context(sentences, settings.held_out, name, given)
        capped = max(counts.values(), default=0) > (settings.max_stories or math.inf)
        own = [SPLITS[side] for side in (VALIDATION, TEST) if side in given]
        table = datasets.Dataset.from_file(str(path))
        yield Stories(table, name, digest.hexdigest(), split, rules, capped, own)


def _written(stories: Iterator[Story], path: Path) -> Iterator[Story]:
    """Passes the stories on, and writes them to an Arrow file."""
    import pyarrow as pa

    texts = [(name, pa.string()) for name in ("topic", "split", "columns")]
    schema = pa.schema([("sentences", pa.list_(pa.string())), *texts])
    with writing(path), pa.ipc.new_stream(str(path), schema) as writer:
        while batch := list(islice(stories, _BATCH_SIZE)):
            rows = ((s.sentences, s.topic, s.split, _as_json(s.columns)) for s in batch)
            writer.write_batch(pa.record_batch(list(zip(*rows, strict=True)), schema=schema))
            yield from batch


def _without_cloze_items(stories: Iterable[Story]) -> Iterator[Story]:
    for story in stories:
        if story.candidates:
            raise StoryrayError(
                f"{story.origin}: this is a Story Cloze item. Those are for evaluation, and a "
                "model trained on them could not be evaluated. Train on whole stories."
            )
        yield story


def _as_json(columns: Mapping[str, Any] | None) -> str | None:
    return json.dumps(columns, default=str) if columns else None


def _saved(path: StoragePath) -> Iterator[Story]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    for batch in pq.ParquetFile(pa.BufferReader(path.read_bytes())).iter_batches(_BATCH_SIZE):
        for row in batch.to_pylist():  # format 1 saved only the sentences and the topic
            known = {"topic": row["topic"], "split": row.get("split", "")}
            columns = json.loads(row.get("columns") or "null")
            yield Story(tuple(row["sentences"]), str(path), columns=columns, **known)
