"""A run folder of the ending generator, and the preparation of its data."""

import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch

from storyray.config.loading import replace
from storyray.data.corpus import Corpus, Splits
from storyray.data.preparation import Stories
from storyray.data.reading import data_settings, read_whole_stories
from storyray.data.seen_sentences import SeenSentences
from storyray.data.sources import Data
from storyray.data.story import Story
from storyray.data.tokenizer import Tokenizer
from storyray.data.word_vectors import WordSpace
from storyray.endings.model_store import ModelStore
from storyray.endings.settings import EndingSettings
from storyray.errors import StoryrayError
from storyray.runs.files import read_story_lines, read_tensors, write_atomically, write_tensors
from storyray.runs.run import Run
from storyray.storage import StoragePath

log = logging.getLogger(__name__)


class EndingRun(Run[EndingSettings, Splits]):
    SYSTEM, SETTINGS = "endings", EndingSettings

    @property
    def tokenizer(self) -> Tokenizer:
        return self.models.load_tokenizer()

    @property
    def models(self) -> ModelStore:
        return ModelStore(self.path)

    def held_out(self, split: str) -> list[list[str]]:
        """Returns the stories that are scored for `split`, which is `validation` or `test`."""
        stories = read_story_lines(self.path / "data" / f"{split}.jsonl")
        return [story["sentences"] for story in stories if not story.get("spare")]

    def read_to_score(self, data: Data, overrides: Mapping[str, Any] = {}) -> Iterator[Story]:
        """Yields other stories, with endings of the size that this run writes."""
        settings = data_settings({"data.ending": self.settings.data.ending, **overrides})
        for story in read_whole_stories(data, settings):
            if story.candidates:
                raise StoryrayError(
                    f"{story.origin}: this is a Story Cloze item, which has two endings. Save each "
                    "as a story of its own, or give the file to `evaluate --cloze`."
                )
            yield story

    @property
    def space(self) -> WordSpace:
        """The word vectors that were learned from the training stories."""
        tensors, notes = read_tensors(self.path / "data" / "space.safetensors")
        return WordSpace(notes["words"], tensors["vectors"].float().numpy())

    @property
    def seen(self) -> SeenSentences:
        """Hashes of the training sentences, to detect copies of them."""
        tensors, _ = read_tensors(self.path / "data" / "seen.safetensors")
        return SeenSentences(tensors["hashes"].numpy())

    def require_untuned(self) -> None:
        if self.settings.generator.pretrained is None:
            raise StoryrayError(f"{self.path} has no untuned model: its generator is an LSTM.")

    @property
    def models_held_whole(self) -> list[str]:
        """The pretrained models that a run which reuses this one need not load again."""
        generator, done = self.settings.generator, self.results
        names = (
            generator.pretrained if "mle" in done and generator.lora_rank is None else None,
            self.settings.discriminator.encoder if "discriminator" in done else None,
        )
        return [name for name in names if name]

    def model_file(self, phase: str) -> StoragePath:
        if phase == "discriminator":
            return self.models.discriminator_file("mle")
        return self.models.generator_file("mle" if phase == "mle" else "adversarial")

    def prepare(
        self, stories: Stories, settings: EndingSettings, source: Self | None
    ) -> tuple[Splits, EndingSettings]:
        """Tokenises the stories, fits the ending length, and saves what evaluation will need."""
        earlier = self if self.exists else source
        tokenizer = _new_tokenizer(stories, settings) if earlier is None else earlier.tokenizer
        splits = stories.encode(tokenizer)
        if len(splits.train) < settings.resources.trainers.count:
            raise StoryrayError(
                "There are fewer stories than trainers. Lower resources.trainers.count."
            )
        if settings.data.max_ending_tokens is None:
            fitted = earlier.settings.data.max_ending_tokens if earlier else None
            fitted = fitted or splits.fitting_ending_length(128 if stories.rules == 1 else 512)
            settings = replace(settings, {"data.max_ending_tokens": fitted})
            if settings.generator.pretrained and earlier is None:
                from storyray.endings import model_checks
                from storyray.models.huggingface import loading

                config = loading.load_config(settings.generator.pretrained, loading.CAUSAL)
                model_checks.require_reach(settings, loading.max_positions(config))
        if not self.exists:
            self._save_held_out(stories, splits, tokenizer, settings.data.max_context_tokens)
            self._save_summary(*((source.space, source.seen) if source else stories.describe()))
        log.info(f"{stories.summary} {len(tokenizer)} tokens.")
        _log_truncation(splits, settings)
        return splits, settings

    def _save_held_out(
        self, stories: Stories, splits: Splits, tokenizer: Tokenizer, context_limit: int
    ) -> None:
        write_atomically(self.path / "tokenizer.json", tokenizer.serialized)
        for name, held_out in (("validation", splits.validation), ("test", splits.test)):
            scored = ({"sentences": story} for story in held_out.stories)
            spare = ({"sentences": s, "spare": True} for s in stories.part(f"spare {name}"))
            lines = (json.dumps(record) + "\n" for record in (*scored, *spare))
            write_atomically(self.path / "data" / f"{name}.jsonl", "".join(lines))
        test = splits.test.corpus
        self.models.save_contexts(test.contexts(test.endings[:256], context_limit))

    def _save_summary(self, space: WordSpace, seen: SeenSentences) -> None:
        """Saves what evaluation needs of the training stories, whose text is not kept."""
        vectors, hashes = torch.from_numpy(space.vectors).half(), torch.from_numpy(seen.hashes)
        data = self.path / "data"
        write_tensors(data / "space.safetensors", {"vectors": vectors}, {"words": space.words})
        write_tensors(data / "seen.safetensors", {"hashes": hashes}, {})


def _new_tokenizer(stories: Stories, settings: EndingSettings) -> Tokenizer:
    if settings.generator.pretrained is None:
        return Tokenizer.train(stories.training_sentences(), settings.tokenizer)
    from storyray.models.huggingface.tokenizer import load_pretrained_tokenizer

    return load_pretrained_tokenizer(settings.generator.pretrained)


def _log_truncation(splits: Splits, settings: EndingSettings) -> None:
    corpora = {
        "training": splits.train,
        "validation": splits.validation.corpus,
        "test": splits.test.corpus,
    }
    for part, measure, name in (
        ("contexts", Corpus.context_lengths, "max_context_tokens"),
        ("endings", Corpus.lengths, "max_ending_tokens"),
    ):
        limit = getattr(settings.data, name)
        counts = {side: (measure(c, c.endings) > limit).sum() for side, c in corpora.items()}
        if cut := ", ".join(f"{count} {side}" for side, count in counts.items() if count):
            log.info(f"{cut} {part} are cut to {limit} tokens (data.{name}).")
