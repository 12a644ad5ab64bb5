"""A run's trained networks. Needs only torch and safetensors, as on a bare GPU host."""

from dataclasses import asdict, dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from storyray.errors import StoryrayError
from storyray.models.discriminator import Discriminator, DiscriminatorShape
from storyray.models.policy import Policy
from storyray.models.seq2seq import Seq2Seq, Seq2SeqShape
from storyray.models.tokens import pad_to_multiple
from storyray.runs.files import read_json, read_tensors, write_tensors
from storyray.storage import Place

FORMAT = 1

Stage = Literal["mle", "adversarial"]
STAGES: tuple[Stage, ...] = get_args(Stage)

_BITS = torch.arange(8, dtype=torch.uint8)


def require_run(path: Place) -> None:
    if not (path / "run.json").is_file():
        raise StoryrayError(f"{path} is not a run: it has no run.json. Give the --out of `train`.")
    found = read_json(path / "run.json").get("format")
    if found != FORMAT:
        raise StoryrayError(
            f"{path} has format {found}, and this storyray reads format {FORMAT}. Upgrade storyray."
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
        assert isinstance(generator, Seq2Seq)
        bits = pad_to_multiple(policy.banned.cpu(), 8).unflatten(1, (-1, 8)) << _BITS
        write_tensors(
            self.generator_file(stage),
            generator.state_dict() | {"banned": bits.sum(2, dtype=torch.uint8)},
            {"shape": asdict(generator.shape), "banned_columns": policy.banned.shape[1]},
        )

    def load_policy(self, stage: Stage) -> Policy:
        tensors, notes = read_tensors(self.generator_file(stage))
        banned = (tensors.pop("banned")[..., None] >> _BITS & 1).flatten(1)
        generator = Seq2Seq(Seq2SeqShape(**notes["shape"]))
        generator.load_state_dict(tensors)
        return Policy(generator, banned[:, : notes["banned_columns"]].contiguous())

    def save_discriminator(self, stage: Stage, network: Discriminator) -> None:
        notes = {"shape": asdict(network.shape)}
        write_tensors(self.discriminator_file(stage), network.state_dict(), notes)

    def load_discriminator(self, stage: Stage) -> Discriminator:
        tensors, notes = read_tensors(self.discriminator_file(stage))
        network = Discriminator(DiscriminatorShape(**notes["shape"]))
        network.load_state_dict(tensors)
        return network

    def save_contexts(self, contexts: Tensor) -> None:
        """Keeps tokenised test contexts beside the networks, for hosts that have no tokenizer."""
        write_tensors(self.run / "data" / "contexts.safetensors", {"contexts": contexts.int()}, {})

    def load_contexts(self) -> Tensor:
        return read_tensors(self.run / "data" / "contexts.safetensors")[0]["contexts"].long()
