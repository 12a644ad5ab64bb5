"""The settings of the ending generator."""

from typing import ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from storyray.config.data import DataSettings, TokenizerSettings
from storyray.config.rewards import DISCRIMINATOR, EndingReward, check_rewards
from storyray.config.section import Section, model_name
from storyray.config.settings import LoggingSettings, Settings, TimeoutSettings


class GeneratorSettings(Section):
    pretrained: str | None = Field(None, min_length=1)
    """The name or folder of a causal language model, to tune in place of the LSTM."""
    lora_rank: int | None = Field(None, ge=1, le=1024)
    """Tune the pretrained model through LoRA adapters of this rank. null tunes all of it."""
    embedding: int = Field(256, ge=1, le=4096)
    """The width of the LSTM's embedding, which is tied to its output layer."""
    hidden: int = Field(256, ge=1, le=4096)
    """The width of the LSTM's encoder and decoder."""
    shared: bool = True
    """Use one LSTM as both encoder and decoder. The paper has two."""
    attention: bool = True
    """Let the decoder attend to the context."""
    copying: bool = True
    """Let the decoder copy tokens, such as an unseen name, from the context."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """The dropout rate whenever the generator trains on human text."""

    _resolve = field_validator("pretrained")(model_name)

    @model_validator(mode="after")
    def _adapters_have_a_model(self) -> Self:
        if self.lora_rank is not None and self.pretrained is None:
            raise ValueError("lora_rank needs generator.pretrained. Set that, or lora_rank=null")
        return self


class MleSettings(Section):
    steps: int = Field(6000, ge=1)
    """The number of maximum-likelihood updates."""
    max_epochs: float = Field(20, gt=0)
    """Stop before `steps` after this many epochs, so that a small corpus is not memorised."""
    batch_size: int = Field(32, ge=1)
    """The number of stories in an update, over all trainers."""
    learning_rate: float = Field(3e-3, gt=0)
    """The peak rate. It warms up over the first 3% of steps and decays to 0 over the last half."""
    weight_decay: float = Field(0.05, ge=0)
    """AdamW's decoupled weight decay."""
    every_sentence: bool = True
    """Learn every sentence from those before it, not only the last. Needs `generator.shared`."""
    without_context: float = Field(0.15, ge=0, lt=1)
    """The share of endings that are trained with no context, so that it also learns p(ending)."""
    sampled_tokens: int | None = Field(1024, ge=1)
    """The negatives of the sampled softmax, beside a batch's own tokens. null is a full softmax."""


class DiscriminatorSettings(Section):
    encoder: str | None = Field(None, min_length=1)
    """The name or folder of a sentence encoder. It replaces `embedding`, `hidden` and `echoes`."""
    encoder_rate: float = Field(0.1, ge=0, le=1)
    """The encoder's learning rate, as a share of the discriminator's. 0 freezes the encoder."""
    embedding: int | None = Field(None, ge=1, le=4096)
    """The width of a new embedding. null copies an LSTM generator's, or else uses `hidden`."""
    hidden: int = Field(128, ge=1, le=4096)
    """The width of the word-level and sentence-level layers."""
    echoes: bool = True
    """Add features that mark the tokens which an ending copies from its context, or repeats."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """The dropout rate of the embedding."""
    loss: Literal["pairwise", "classification"] = "pairwise"
    """Rank the human ending above each wrong one, or classify each by itself as the paper does."""
    corrupted: float = Field(0.4, ge=0, lt=1)
    """The share of the negatives' weight for copied, repeating and name-swapped endings."""
    mismatched: float = Field(0.3, ge=0, lt=1)
    """The share of the rest for other stories' human endings. Generated ones get what is left."""
    steps: int = Field(1000, ge=1)
    """The number of pre-training updates."""
    batch_size: int = Field(64, ge=1)
    """The number of contexts in an update, over all trainers, here and in the adversarial phase."""
    learning_rate: float = Field(2e-3, gt=0)
    """The peak rate of pre-training, on the same schedule as `mle.learning_rate`."""

    _resolve = field_validator("encoder")(model_name)


class AdversarialSettings(Section):
    steps: int = Field(300, ge=1)
    """The number of steps, each of `d_steps` and then `g_steps` updates."""
    d_steps: int = Field(1, ge=0)
    """The number of discriminator updates in a step. 0 freezes the discriminator."""
    g_steps: int = Field(1, ge=1)
    """The number of generator updates in a step."""
    credit: Literal["token", "stride", "group", "beams"] = "token"
    """Roll out after each token (SeqGAN) or `stride`, or compare whole samples (RLOO) or beams."""
    rollouts: int = Field(8, ge=1, le=4096)
    """The number of Monte Carlo rollouts that a token's reward averages: the paper's M."""
    stride: int = Field(4, ge=1, le=256)
    """With credit=stride, the number of tokens that share one reward."""
    group: int = Field(4, ge=2, le=256)
    """With credit=group or beams, the number of endings that are compared for each context."""
    batch_size: int = Field(32, ge=1)
    """The number of endings in a generator update, over all trainers."""
    learning_rate: float = Field(1e-4, gt=0)
    """The generator's learning rate."""
    decay: bool = False
    """Give the generator's rate the warm-up and the decay of `mle.learning_rate`."""
    discriminator_learning_rate: float = Field(3e-4, gt=0)
    """The discriminator's learning rate in this phase."""
    temperature: float = Field(1.0, ge=0.1, le=10)
    """The policy's temperature, in sampling, in rollouts and in the loss."""
    baseline: Literal["prefix", "running_mean"] = "prefix"
    """What is subtracted from a reward: the previous prefix's, or its position's running mean."""
    normalize: bool = True
    """Divide a batch's advantages by their root mean square, so that no reward's unit counts."""
    epochs: int = Field(1, ge=1, le=64)
    """The number of optimiser steps that a generator update takes on its batch."""
    clip: float = Field(0.2, gt=0, lt=1)
    """PPO's clip range: how far the later epochs are paid to move a token's probability."""
    reward_scale: float = Field(1.0, ge=0)
    """The reward's weight against `teacher_forcing` and `kl`."""
    teacher_forcing: float = Field(0.0, ge=0)
    """The weight of maximum likelihood on the batch's human endings."""
    kl: float = Field(0.05, ge=0)
    """The weight of the KL divergence from the maximum-likelihood generator."""
    closeness: float = Field(0.0, ge=0)
    """With credit=group or beams, the weight of a reward for being like the human ending."""
    fluency: float = Field(0.0, ge=0)
    """With credit=group or beams, the weight of the MLE model's log p(ending) as a reward."""
    min_variety: float = Field(0.95, ge=0, le=2)
    """With credit=beams, the share of the MLE model's distinct-2 that training holds on to."""
    min_length: float = Field(0.9, ge=0, le=1.2)
    """With credit=beams, the share of the MLE model's mean length that training holds on to."""
    shuffle_rewards: bool = False
    """Run a control: shuffle the advantages among each trainer's tokens."""
    max_lag: int = Field(0, ge=0, le=16)
    """The staleness allowed to a batch, in generator updates. Only 0 resumes bit for bit."""
    max_importance: float = Field(2.0, ge=1)
    """The cap on a token's importance weight, which corrects for a stale batch."""
    check_every: int = Field(50, ge=1)
    """The steps between validations, which check perplexity, diversity and the discriminator."""
    max_drift: float = Field(1.5, gt=1)
    """A model fails its check when its perplexity is this many times the MLE model's."""
    keep: Literal["best", "last"] = "best"
    """Save the best model that passed its check, or the last model even if it failed."""

    @property
    def effective_rollouts(self) -> int:
        """The number of rollouts from each prefix, which is 0 where whole endings are compared."""
        return 0 if self.group_size > 1 else self.rollouts

    @property
    def effective_stride(self) -> int:
        """The number of tokens between two forks, which is 1 unless credit=stride."""
        return self.stride if self.credit == "stride" else 1

    @property
    def group_size(self) -> int:
        """The number of endings that are sampled for each context."""
        return self.group if self.credit in ("group", "beams") else 1

    @model_validator(mode="after")
    def _groups_fill_the_batch(self) -> Self:
        if self.batch_size % self.group_size:
            raise ValueError(
                f"batch_size counts endings, so make it a multiple of group={self.group}"
            )
        return self

    @model_validator(mode="after")
    def _reward_scale_has_an_effect(self) -> Self:
        if self.reward_scale != 1 and self.teacher_forcing == 0 and self.kl == 0:
            raise ValueError(
                "reward_scale weighs the reward against teacher_forcing and kl, and both are 0, "
                "so Adam would cancel it. Raise one of them, or leave reward_scale at 1"
            )
        return self


class DecodingSettings(Section):
    beams: int = Field(1, ge=1, le=256)
    """The beam width of `generate` when it does not sample. 1 is greedy."""
    length_penalty: float = Field(1.0, ge=0)
    """Beams are ranked by log-probability over length to this power."""
    guidance: float = Field(0.0, ge=0, le=10)
    """The MMI weight: how much search favours the tokens that the context makes likelier."""
    no_repeat: int | None = Field(None, ge=2, le=256)
    """Search never repeats an n-gram of this many tokens in an ending."""

    @property
    def rules(self) -> tuple[float, float, int | None]:
        """The arguments of `beam_search` that follow the beam width and the length limit."""
        return self.length_penalty, self.guidance, self.no_repeat

    @property
    def searches_greedily(self) -> bool:
        return self.beams == 1 and not self.guidance and self.no_repeat is None


class RoleSettings(Section):
    count: int = Field(1, ge=1)
    """The number of processes in this role."""
    cpus: float | None = Field(None, ge=0)
    """The Ray CPUs for each process. By default they are fitted to the cluster."""
    gpus: float | None = Field(None, ge=0, le=1)
    """The share of a GPU for each process. By default it is fitted to the cluster; 0 uses none."""
    threads: int | None = Field(None, ge=1)
    """The torch threads for each process. By default they are fitted to its CPUs."""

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
    """How many times training restarts from its checkpoint after a trainer dies."""


class EndingSettings(Settings):
    PHASES: ClassVar = {
        "mle": ("data.", "tokenizer.", "generator.", "mle."),
        "discriminator": ("discriminator.", "adversarial.temperature"),
        "adversarial": ("adversarial.", "rewards."),
    }

    system: Literal["endings"] = "endings"
    """What the recipe trains."""
    seed: int = Field(0, ge=0)
    """The seed of every random choice but the held-out split, which depends on the text alone."""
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
        return {name: reward for name, reward in self.rewards.items() if name != DISCRIMINATOR}

    @property
    def unused(self) -> dict[str, str]:
        """The settings that have no effect given the others, each with the reason."""
        credit, encoder = self.adversarial.credit, self.discriminator.encoder
        floors, rollouts = ["min_variety", "min_length"], ["rollouts", "stride", "baseline"]
        keys = {
            "token": ["stride", "group", "closeness", "fluency", *floors],
            "stride": ["group", "closeness", "fluency", *floors],
            "group": [*rollouts, *floors],
            "beams": [*rollouts, "clip", "max_importance"],
        }[credit]
        reasons = {f"adversarial.{key}": f"adversarial.credit is {credit}" for key in keys}
        if self.generator.pretrained:
            sizes = self.generator.model_dump(exclude={"pretrained", "lora_rank"})
            reasons |= {f"generator.{key}": "the generator is pretrained" for key in sizes}
        if not encoder:
            return reasons | {"discriminator.encoder_rate": "discriminator.encoder is null"}
        if self.generator.pretrained:
            reasons |= {
                f"tokenizer.{key}": "both models bring their own" for key in ("kind", "size")
            }
        keys = ["embedding", "hidden", "echoes"]
        return reasons | {f"discriminator.{key}": "discriminator.encoder is set" for key in keys}

    @field_validator("rewards")
    @classmethod
    def _include_the_discriminator(
        cls, rewards: dict[str, EndingReward]
    ) -> dict[str, EndingReward]:
        own = dict(rewards)
        discriminator = own.pop(DISCRIMINATOR, EndingReward())
        check_rewards(own)
        if discriminator != EndingReward(weight=discriminator.weight):
            raise ValueError(f"rewards.{DISCRIMINATOR} takes only a weight")
        if not any(reward.weight for reward in (discriminator, *own.values())):
            raise ValueError("Every reward has weight 0, so there is nothing to learn from")
        return {DISCRIMINATOR: discriminator, **own}

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.mle.every_sentence and not (self.generator.shared or self.generator.pretrained):
            raise ValueError("mle.every_sentence needs generator.shared. Set both or neither")
        fluency = self.adversarial.fluency and self.adversarial.group_size > 1
        needs = {"decoding.guidance": self.decoding.guidance, "adversarial.fluency": fluency}
        if not self.mle.without_context and (keys := [key for key in needs if needs[key]]):
            raise ValueError(
                f"{keys[0]} needs p(ending), which mle.without_context=0 never teaches. "
                f"Raise that, or set {' and '.join(f'{key}=0' for key in keys)}"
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
