"""Saves and loads a run's models. The LSTMs need only torch and safetensors."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

import torch
from torch import Tensor

from storyray.data.tokens import pad_to_multiple
from storyray.errors import StoryrayError
from storyray.models.discriminators.base import Discriminator, HierarchicalDiscriminator
from storyray.models.discriminators.lstm import DiscriminatorShape, LstmDiscriminator
from storyray.models.policy import Policy
from storyray.models.seq2seq import Seq2Seq, Seq2SeqShape
from storyray.models.weights import assign, trainable
from storyray.runs.files import damaged, loading_tensors, read_tensors, read_text, write_tensors
from storyray.storage import StoragePath

if TYPE_CHECKING:
    from storyray.data.tokenizer import Tokenizer

Stage = Literal["mle", "adversarial"]
STAGES: tuple[Stage, ...] = get_args(Stage)

_BITS = torch.arange(8, dtype=torch.uint8)  # the mask of banned tokens is stored as packed bits


@dataclass(frozen=True)
class ModelStore:
    """The model files of a run, with a generator and a discriminator for each stage.

    The `mle` stage has the pre-trained pair, and the `adversarial` stage has the final pair.
    """

    run: StoragePath

    def generator_file(self, stage: Stage) -> StoragePath:
        return self.run / "models" / stage / "generator.safetensors"

    def discriminator_file(self, stage: Stage) -> StoragePath:
        return self.run / "models" / stage / "discriminator.safetensors"

    def finished_stages(self) -> list[Stage]:
        return [stage for stage in STAGES if self.generator_file(stage).exists()]

    def choose_stage(self, wanted: str | None = None) -> Stage:
        """Returns `wanted`, or by default the last finished stage. Raises if it is not there."""
        if wanted is not None and wanted not in STAGES:
            raise StoryrayError(f"There is no stage '{wanted}'. Choose {' or '.join(STAGES)}.")
        for stage in reversed(self.finished_stages()):
            if wanted in (None, stage):
                return stage
        raise StoryrayError(
            f"{self.run} has no {wanted or 'finished'} model yet. Its `train` command resumes it."
        )

    def save_policy(self, stage: Stage, policy: Policy) -> None:
        generator = policy.generator
        if isinstance(generator, Seq2Seq):
            bits = pad_to_multiple(policy.banned.cpu(), 8).unflatten(1, (-1, 8)) << _BITS
            tensors = trainable(generator) | {"banned": bits.sum(2, dtype=torch.uint8)}
            notes = {"shape": asdict(generator.shape), "banned_columns": policy.banned.shape[1]}
        else:
            from storyray.models.huggingface import adapters
            from storyray.models.huggingface.generator import Transformer

            assert isinstance(generator, Transformer)
            tensors, notes = trainable(generator), adapters.transformer_notes(generator)
        write_tensors(self.generator_file(stage), tensors, notes)

    def load_policy(self, stage: Stage) -> Policy:
        with loading_tensors(self.generator_file(stage)) as (tensors, notes):
            if "origin" in notes:
                from storyray.models.huggingface import adapters

                return adapters.as_policy(adapters.stored_transformer(notes, tensors, self.run))
            banned = (tensors.pop("banned")[..., None] >> _BITS & 1).flatten(1)
            generator = Seq2Seq(Seq2SeqShape(**notes["shape"]))
            assign(trainable(generator), tensors)
            return Policy(generator, banned[:, : notes["banned_columns"]].contiguous())

    def load_untuned_policy(self) -> Policy:
        with loading_tensors(self.generator_file(self.choose_stage())) as (_, notes):
            from storyray.models.huggingface import adapters

            return adapters.as_policy(adapters.untuned_transformer(notes))

    def save_discriminator(self, stage: Stage, network: Discriminator) -> None:
        """Saves the whole discriminator, with its own encoder and tokenizer if it has them."""
        write_tensors(self.discriminator_file(stage), network.stored_parameters(), network.config())

    def load_discriminator(self, stage: Stage) -> Discriminator:
        with loading_tensors(self.discriminator_file(stage)) as (tensors, notes):
            network = self._blank_discriminator(notes)
            assign(network.stored_parameters(), tensors)
            return network

    def load_tokenizer(self) -> "Tokenizer":
        from storyray.data.tokenizer import read_tokenizer

        serialized = read_text(file := self.run / "tokenizer.json")
        try:
            return read_tokenizer(serialized)
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise damaged(file, error) from None

    def _blank_discriminator(self, notes: Mapping[str, Any]) -> Discriminator:
        if "tokenizer" not in notes:
            return LstmDiscriminator(DiscriminatorShape(**notes["shape"]))
        from storyray.data.tokenizer import read_tokenizer
        from storyray.models.discriminators.text import TextDiscriminator

        tokenizer = read_tokenizer(notes["tokenizer"])
        network: HierarchicalDiscriminator
        if "encoder" in notes:
            from storyray.models.discriminators.encoder import EncoderDiscriminator

            network = EncoderDiscriminator.blank(notes["encoder"], tokenizer)
        else:
            network = LstmDiscriminator(DiscriminatorShape(**notes["shape"]))
        return TextDiscriminator(network, self.load_tokenizer(), tokenizer)

    def save_contexts(self, contexts: Tensor) -> None:
        """Keeps tokenised test contexts beside the networks, for hosts that have no tokenizer."""
        write_tensors(self.run / "data" / "contexts.safetensors", {"contexts": contexts.int()}, {})

    def load_contexts(self) -> Tensor:
        return read_tensors(self.run / "data" / "contexts.safetensors")[0]["contexts"].long()
