"""A run of the ending generator."""

import json
import logging
from typing import Self

import torch

from storyray.config.endings import EndingSettings
from storyray.config.loading import replace
from storyray.data.preparation import Splits, Stories
from storyray.data.seen import SeenSentences
from storyray.data.space import WordSpace
from storyray.data.tokenizer import Tokenizer
from storyray.errors import StoryrayError
from storyray.runs.files import read_story_lines, read_tensors, write_atomically, write_tensors
from storyray.runs.folder import Run
from storyray.runs.networks import Networks
from storyray.storage import Place

log = logging.getLogger(__name__)


class EndingRun(Run[EndingSettings, Splits]):
    SYSTEM = "endings"

    @property
    def tokenizer(self) -> Tokenizer:
        return self.networks.load_tokenizer()

    @property
    def networks(self) -> Networks:
        return Networks(self.path)

    def held_out(self, split: str) -> list[list[str]]:
        """The `validation` or `test` stories that are scored."""
        stories = read_story_lines(self.path / "data" / f"{split}.jsonl")
        return [each["sentences"] for each in stories if not each.get("spare")]

    @property
    def space(self) -> WordSpace:
        tensors, notes = read_tensors(self.path / "data" / "space.safetensors")
        return WordSpace(notes["words"], tensors["vectors"].float().numpy())

    @property
    def seen(self) -> SeenSentences:
        tensors, _ = read_tensors(self.path / "data" / "seen.safetensors")
        return SeenSentences(tensors["hashes"].numpy())

    def require_untuned(self) -> None:
        if self.settings.generator.pretrained is None:
            raise StoryrayError(f"{self.path} has no untuned model: its generator is an LSTM.")

    def model_file(self, phase: str) -> Place:
        if phase == "discriminator":
            return self.networks.discriminator_file("mle")
        return self.networks.generator_file("mle" if phase == "mle" else "adversarial")

    def prepare(
        self, stories: Stories, settings: EndingSettings, source: Self | None
    ) -> tuple[Splits, EndingSettings]:
        earlier = self if self.exists else source
        tokenizer = _new_tokenizer(stories, settings) if earlier is None else earlier.tokenizer
        splits = stories.encode(tokenizer)
        if len(splits.train) < settings.resources.trainers.count:
            raise StoryrayError(
                "There are fewer stories than trainers. Lower resources.trainers.count."
            )
        if settings.data.max_ending_tokens is None:
            fitted = earlier.settings.data.max_ending_tokens if earlier else None
            fitted = fitted or splits.fitting_ending_length()
            settings = replace(settings, {"data.max_ending_tokens": fitted})
            if settings.generator.pretrained and not self.exists:
                from storyray.pretrained import checks, loading

                config = loading.load_config(settings.generator.pretrained, loading.CAUSAL)
                checks.require_reach(settings, loading.reach_of(config))
        if not self.exists:
            self._keep_held_out(stories, splits, tokenizer, settings.data.max_context_tokens)
            self._keep_summary(*((source.space, source.seen) if source else stories.describe()))
        log.info(f"{stories.summary} {len(tokenizer)} tokens.")
        _count_cuts(splits, settings)
        return splits, settings

    def _keep_held_out(
        self, stories: Stories, splits: Splits, tokenizer: Tokenizer, context_limit: int
    ) -> None:
        write_atomically(self.path / "tokenizer.json", tokenizer.serialized)
        for name, held_out in (("validation", splits.validation), ("test", splits.test)):
            scored = ({"sentences": story} for story in held_out.stories)
            spare = ({"sentences": s, "spare": True} for s in stories.part(f"spare {name}"))
            lines = (json.dumps(record) + "\n" for record in (*scored, *spare))
            write_atomically(self.path / "data" / f"{name}.jsonl", "".join(lines))
        test = splits.test.corpus
        self.networks.save_contexts(test.contexts(test.endings[:256], context_limit))

    def _keep_summary(self, space: WordSpace, seen: SeenSentences) -> None:
        """What evaluation needs to know of the training stories, whose text is not kept."""
        vectors, hashes = torch.from_numpy(space.vectors).half(), torch.from_numpy(seen.hashes)
        data = self.path / "data"
        write_tensors(data / "space.safetensors", {"vectors": vectors}, {"words": space.words})
        write_tensors(data / "seen.safetensors", {"hashes": hashes}, {})


def _new_tokenizer(stories: Stories, settings: EndingSettings) -> Tokenizer:
    if settings.generator.pretrained is None:
        return Tokenizer.train(stories.training_sentences(), settings.tokenizer)
    from storyray.pretrained.tokenizer import borrow_tokenizer

    return borrow_tokenizer(settings.generator.pretrained)


def _count_cuts(splits: Splits, settings: EndingSettings) -> None:
    train, limits = splits.train, settings.data
    for part, lengths, name in (
        ("contexts", train.context_lengths(train.endings), "max_context_tokens"),
        ("endings", train.lengths(train.endings), "max_ending_tokens"),
    ):
        limit = getattr(limits, name)
        if cut := int((lengths > limit).sum()):
            log.info(f"{cut} training {part} are cut to {limit} tokens (data.{name}).")
