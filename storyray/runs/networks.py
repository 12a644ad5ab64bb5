"""A run's trained networks. The LSTMs need only torch and safetensors, as on a bare GPU host."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

import torch
from torch import Tensor

from storyray.errors import StoryrayError
from storyray.models.discriminator import (
    Discriminator,
    DiscriminatorShape,
    Hierarchy,
    LstmDiscriminator,
)
from storyray.models.policy import Policy
from storyray.models.seq2seq import Seq2Seq, Seq2SeqShape
from storyray.models.tokens import pad_to_multiple
from storyray.models.weights import assign, learned
from storyray.runs.files import damaged, read_json, read_tensors, read_text, stored, write_tensors
from storyray.storage import Place

if TYPE_CHECKING:
    from storyray.data.tokenizer import Tokenizer

FORMAT = 2

Stage = Literal["mle", "adversarial"]
STAGES: tuple[Stage, ...] = get_args(Stage)

_BITS = torch.arange(8, dtype=torch.uint8)


def require_run(path: Place) -> None:
    if not (path / "run.json").is_file():
        raise StoryrayError(f"{path} is not a run: it has no run.json. Give the --out of `train`.")
    found = read_json(path / "run.json").get("format")
    if found not in range(1, FORMAT + 1):
        raise StoryrayError(
            f"{path} has format {found}, and this storyray reads up to format {FORMAT}. "
            "Upgrade storyray."
        )


@dataclass(frozen=True)
class Networks:
    """The `mle` stage has the pre-trained generator and discriminator; `adversarial`, the final."""

    run: Place

    def generator_file(self, stage: Stage) -> Place:
        return self.run / "models" / stage / "generator.safetensors"

    def discriminator_file(self, stage: Stage) -> Place:
        return self.run / "models" / stage / "discriminator.safetensors"

    def finished_stages(self) -> list[Stage]:
        return [stage for stage in STAGES if self.generator_file(stage).exists()]

    def choose_stage(self, wanted: str | None = None) -> Stage:
        """`wanted`, or else the last stage that has finished."""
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
            tensors = learned(generator) | {"banned": bits.sum(2, dtype=torch.uint8)}
            notes = {"shape": asdict(generator.shape), "banned_columns": policy.banned.shape[1]}
        else:
            from storyray.pretrained import adapting
            from storyray.pretrained.generator import Transformer

            assert isinstance(generator, Transformer)
            tensors, notes = learned(generator), adapting.notes_of(generator)
        write_tensors(self.generator_file(stage), tensors, notes)

    def load_policy(self, stage: Stage) -> Policy:
        with stored(self.generator_file(stage)) as (tensors, notes):
            if "origin" in notes:
                from storyray.pretrained import adapting

                return adapting.policy_of(adapting.stored_transformer(notes, tensors, self.run))
            banned = (tensors.pop("banned")[..., None] >> _BITS & 1).flatten(1)
            generator = Seq2Seq(Seq2SeqShape(**notes["shape"]))
            assign(learned(generator), tensors)
            return Policy(generator, banned[:, : notes["banned_columns"]].contiguous())

    def load_untuned_policy(self) -> Policy:
        with stored(self.generator_file(self.choose_stage())) as (_, notes):
            from storyray.pretrained import adapting

            return adapting.policy_of(adapting.untuned_transformer(notes))

    def save_discriminator(self, stage: Stage, network: Discriminator) -> None:
        """Whole, with any encoder and tokenizer of its own."""
        write_tensors(self.discriminator_file(stage), network.stored(), network.notes())

    def load_discriminator(self, stage: Stage) -> Discriminator:
        with stored(self.discriminator_file(stage)) as (tensors, notes):
            network = self._blank_discriminator(notes)
            assign(network.stored(), tensors)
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
        from storyray.rewards.text import TextDiscriminator

        own = read_tokenizer(notes["tokenizer"])
        reader: Hierarchy
        if "encoder" in notes:
            from storyray.pretrained.encoder import EncoderDiscriminator

            reader = EncoderDiscriminator.blank(notes["encoder"], own)
        else:
            reader = LstmDiscriminator(DiscriminatorShape(**notes["shape"]))
        return TextDiscriminator(reader, self.load_tokenizer(), own)

    def save_contexts(self, contexts: Tensor) -> None:
        """Keeps tokenised test contexts beside the networks, for hosts that have no tokenizer."""
        write_tensors(self.run / "data" / "contexts.safetensors", {"contexts": contexts.int()}, {})

    def load_contexts(self) -> Tensor:
        return read_tensors(self.run / "data" / "contexts.safetensors")[0]["contexts"].long()
