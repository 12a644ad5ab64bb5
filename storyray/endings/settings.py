"""The settings of the ending generator."""

from typing import ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from storyray.config.data import DataSettings, TokenizerSettings
from storyray.config.rewards import DISCRIMINATOR, EndingReward, check_rewards
from storyray.config.section import Section, model_name
from storyray.config.settings import LoggingSettings, Settings, TimeoutSettings


class GeneratorSettings(Section):
    pretrained: str | None = Field(None, min_length=1)
    """A causal language model's name or folder, in place of the LSTM that the rest describe."""
    lora_rank: int | None = Field(None, ge=1, le=1024)
    """Tune the pretrained model through LoRA adapters of this rank. null tunes all of it."""
    embedding: int = Field(256, ge=1, le=4096)
    """Width of the embedding, which is also the output layer."""
    hidden: int = Field(256, ge=1, le=4096)
    """Width of the encoder and the decoder."""
    shared: bool = True
    """Read and write with one LSTM. The paper has an encoder and a decoder apart."""
    attention: bool = True
    """Let the decoder attend to the context."""
    copying: bool = True
    """Let the decoder copy tokens, such as an unseen name, from the context."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """Applied whenever the generator learns from human text."""

    _resolve = field_validator("pretrained")(model_name)

    @model_validator(mode="after")
    def _adapters_have_a_model(self) -> Self:
        if self.lora_rank is not None and self.pretrained is None:
            raise ValueError("lora_rank needs generator.pretrained. Set that, or lora_rank=null")
        return self


class MleSettings(Section):
    steps: int = Field(6000, ge=1)
    """Updates of maximum likelihood."""
    max_epochs: float = Field(20, gt=0)
    """Stop sooner than `steps` after this many passes, so that a small corpus is not memorised."""
    batch_size: int = Field(32, ge=1)
    """Stories in an update, over all trainers."""
    learning_rate: float = Field(3e-3, gt=0)
    """The peak. It rises over the first 3% of the steps and falls to zero over the last half."""
    weight_decay: float = Field(0.05, ge=0)
    """AdamW's decoupled decay."""
    every_sentence: bool = True
    """Learn every sentence from those before it, not only the last. Needs `generator.shared`."""
    without_context: float = Field(0.15, ge=0, lt=1)
    """The share of endings learned with no context, which teaches p(ending) as well."""
    sampled_tokens: int | None = Field(1024, ge=1)
    """Tokens, beside a batch's own, that stand for the vocabulary in the softmax. null is all."""


class DiscriminatorSettings(Section):
    encoder: str | None = Field(None, min_length=1)
    """A sentence encoder's name or folder, in place of `embedding`, `hidden` and `echoes`."""
    encoder_rate: float = Field(0.1, ge=0, le=1)
    """The encoder's learning rate, as a share of the rest's. With 0 it is frozen."""
    embedding: int | None = Field(None, ge=1, le=4096)
    """Width of a fresh embedding. By default a copy of an LSTM generator's, or else `hidden`."""
    hidden: int = Field(128, ge=1, le=4096)
    """Width of the word and sentence levels."""
    echoes: bool = True
    """Mark the tokens of an ending that its context has, and those that it repeats."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """Applied to the embedding."""
    mismatched: float = Field(0.3, ge=0, lt=1)
    """The share of the negatives' weight that goes to human endings of other stories."""
    steps: int = Field(1000, ge=1)
    """Updates of pre-training."""
    batch_size: int = Field(64, ge=1)
    """Contexts in an update, over all trainers, here and in the adversarial phase."""
    learning_rate: float = Field(2e-3, gt=0)
    """The peak of pre-training, on the same schedule as maximum likelihood."""

    _resolve = field_validator("encoder")(model_name)


class AdversarialSettings(Section):
    steps: int = Field(300, ge=1)
    """Rounds of `d_steps` and then `g_steps`."""
    d_steps: int = Field(1, ge=0)
    """Discriminator updates in a round. With 0 it stays as pre-trained."""
    g_steps: int = Field(1, ge=1)
    """Generator updates in a round."""
    credit: Literal["token", "stride", "group"] = "token"
    """Rollouts after every token; after every `stride` tokens; or none, and `group` endings."""
    rollouts: int = Field(8, ge=1, le=4096)
    """M: Monte Carlo completions behind each token's reward."""
    stride: int = Field(4, ge=1, le=256)
    """With credit=stride, the tokens that share one reward."""
    group: int = Field(4, ge=2, le=256)
    """With credit=group, the endings to each context. Each is compared with the others' mean."""
    batch_size: int = Field(32, ge=1)
    """Endings in a generator update, over all trainers."""
    learning_rate: float = Field(1e-4, gt=0)
    """The generator's."""
    discriminator_learning_rate: float = Field(3e-4, gt=0)
    """The discriminator's."""
    temperature: float = Field(1.0, ge=0.1, le=10)
    """Of the policy that is sampled, completed and trained."""
    baseline: Literal["prefix", "running_mean"] = "prefix"
    """What a token's reward is compared with: the fork's before it, or its position's mean."""
    reward_scale: float = Field(1.0, ge=0)
    """The reward's weight against `teacher_forcing` and `kl`."""
    teacher_forcing: float = Field(0.0, ge=0)
    """The weight of maximum likelihood on the batch's human endings."""
    kl: float = Field(0.0, ge=0)
    """The weight of the KL divergence from the maximum-likelihood generator."""
    shuffle_rewards: bool = False
    """The control: deal the advantages out at random among a trainer's tokens."""
    max_lag: int = Field(0, ge=0, le=16)
    """Generator updates by which a batch may be out of date. 0 is synchronous and repeatable."""
    max_importance: float = Field(2.0, ge=1)
    """Where a token's importance weight is cut off."""
    check_every: int = Field(50, ge=1)
    """Steps between checks of perplexity, diversity and the discriminator on validation stories."""
    max_drift: float = Field(1.5, gt=1)
    """A model fails its check when its perplexity is this many times the MLE model's."""
    keep: Literal["best", "last"] = "best"
    """Save the best model that passed its check, or the last whatever became of it."""

    @property
    def completions(self) -> int:
        """At each fork, under `credit`."""
        return 0 if self.credit == "group" else self.rollouts

    @property
    def fork_every(self) -> int:
        return self.stride if self.credit == "stride" else 1

    @property
    def group_size(self) -> int:
        """To each context."""
        return self.group if self.credit == "group" else 1

    @model_validator(mode="after")
    def _groups_fill_the_batch(self) -> Self:
        if self.batch_size % self.group_size:
            raise ValueError(
                f"batch_size counts endings, so make it a multiple of group={self.group}"
            )
        return self

    @model_validator(mode="after")
    def _scale_has_a_counterweight(self) -> Self:
        if self.reward_scale != 1 and self.teacher_forcing == 0 and self.kl == 0:
            raise ValueError(
                "reward_scale weighs the reward against teacher_forcing and kl, and both are 0, "
                "so Adam would cancel it. Raise one of them, or leave reward_scale at 1"
            )
        return self


class DecodingSettings(Section):
    beams: int = Field(1, ge=1, le=256)
    """Beams of `generate` when it does not sample. 1 is greedy."""
    length_penalty: float = Field(1.0, ge=0)
    """Beams are ranked by log-probability over length to this power."""
    guidance: float = Field(0.0, ge=0, le=10)
    """How far search favours the tokens that the context makes likelier."""
    no_repeat: int | None = Field(None, ge=2, le=256)
    """Search never writes the same run of this many tokens twice in an ending."""

    @property
    def searches_greedily(self) -> bool:
        return self.beams == 1 and not self.guidance and self.no_repeat is None


class RoleSettings(Section):
    count: int = Field(1, ge=1)
    """Processes in this role."""
    cpus: float | None = Field(None, ge=0)
    """Ray CPUs for each. By default fitted to the cluster."""
    gpus: float | None = Field(None, ge=0, le=1)
    """The share of a GPU for each. By default fitted to the cluster; 0 keeps it on the CPU."""
    threads: int | None = Field(None, ge=1)
    """Torch threads for each. By default fitted to its CPUs."""

    @model_validator(mode="after")
    def _cpus_are_whole_above_one(self) -> Self:
        if self.cpus is not None and self.cpus > 1 and not self.cpus.is_integer():
            raise ValueError("Ray takes a fraction of a CPU only below 1; make cpus whole")
        return self


class ResourceSettings(TimeoutSettings):
    trainers: RoleSettings = RoleSettings()
    samplers: RoleSettings = RoleSettings()
    scorers: RoleSettings = RoleSettings()
    max_failures: int = Field(3, ge=0)
    """Times that training restarts from its checkpoint after a trainer dies."""


class EndingSettings(Settings):
    PHASES: ClassVar = {
        "mle": ("data.", "tokenizer.", "generator.", "mle."),
        "discriminator": ("discriminator.", "adversarial.temperature"),
        "adversarial": ("adversarial.", "rewards."),
    }

    system: Literal["endings"] = "endings"
    """What the recipe trains."""
    seed: int = Field(0, ge=0)
    """Behind every random choice but the held-out split, which depends on the text alone."""
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    """`auto` is bfloat16 where the hardware is fast at it. Saved weights are always float32."""
    data: DataSettings = DataSettings()
    tokenizer: TokenizerSettings = TokenizerSettings()
    generator: GeneratorSettings = GeneratorSettings()
    mle: MleSettings = MleSettings()
    discriminator: DiscriminatorSettings = DiscriminatorSettings()
    adversarial: AdversarialSettings = AdversarialSettings()
    rewards: dict[str, EndingReward] = Field({}, validate_default=True)
    decoding: DecodingSettings = DecodingSettings()
    resources: ResourceSettings = ResourceSettings()
    logging: LoggingSettings = LoggingSettings()

    @property
    def own_rewards(self) -> dict[str, EndingReward]:
        return {name: each for name, each in self.rewards.items() if name != DISCRIMINATOR}

    @property
    def unused(self) -> dict[str, str]:
        """The settings that others leave with no effect, each with the reason."""
        credit, encoder = self.adversarial.credit, self.discriminator.encoder
        keys = {"token": ["stride", "group"], "stride": ["group"]}.get(
            credit, ["rollouts", "stride", "baseline"]
        )
        found = {f"adversarial.{key}": f"adversarial.credit is {credit}" for key in keys}
        if self.generator.pretrained:
            sizes = self.generator.model_dump(exclude={"pretrained", "lora_rank"})
            found |= {f"generator.{key}": "the generator is pretrained" for key in sizes}
        if not encoder:
            return found | {"discriminator.encoder_rate": "discriminator.encoder is null"}
        if self.generator.pretrained:
            found |= {f"tokenizer.{key}": "both models bring their own" for key in ("kind", "size")}
        keys = ["embedding", "hidden", "echoes"]
        return found | {f"discriminator.{key}": "discriminator.encoder is set" for key in keys}

    @field_validator("rewards")
    @classmethod
    def _include_the_discriminator(cls, given: dict[str, EndingReward]) -> dict[str, EndingReward]:
        own = dict(given)
        judge = own.pop(DISCRIMINATOR, EndingReward())
        check_rewards(own)
        if judge != EndingReward(weight=judge.weight):
            raise ValueError(f"rewards.{DISCRIMINATOR} takes only a weight")
        if not any(each.weight for each in (judge, *own.values())):
            raise ValueError("Every reward has weight 0, so there is nothing to learn from")
        return {DISCRIMINATOR: judge, **own}

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.mle.every_sentence and not (self.generator.shared or self.generator.pretrained):
            raise ValueError("mle.every_sentence needs generator.shared. Set both or neither")
        if self.decoding.guidance and not self.mle.without_context:
            raise ValueError(
                "decoding.guidance needs p(ending), which mle.without_context=0 never teaches. "
                "Raise that, or set decoding.guidance=0"
            )
        return self

    @model_validator(mode="after")
    def _every_trainer_has_work(self) -> Self:
        trainers = self.resources.trainers.count
        for name in ("mle", "discriminator", "adversarial"):
            least = trainers * (self.adversarial.group_size if name == "adversarial" else 1)
            if getattr(self, name).batch_size < least:
                raise ValueError(
                    f"{name}.batch_size must be at least {least} for {trainers} trainers"
                )
        return self
