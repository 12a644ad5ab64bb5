"""The networks that a run begins with."""

import numpy as np

from storyray.data.corpus import Corpus
from storyray.data.tokenizer import Tokenizer
from storyray.endings.settings import EndingSettings
from storyray.models.discriminators.base import Discriminator
from storyray.models.discriminators.lstm import DiscriminatorShape, LstmDiscriminator
from storyray.models.discriminators.text import TextDiscriminator
from storyray.models.policy import Policy
from storyray.models.randomness import seeded
from storyray.models.seq2seq import Seq2Seq, Seq2SeqShape

_SENTENCES_FOR_A_VOCABULARY = 100_000


def new_policy(settings: EndingSettings, tokenizer: Tokenizer) -> Policy:
    chosen = settings.generator
    with seeded(settings.seed, "generator"):
        if chosen.pretrained is None:
            sizes = chosen.model_dump(exclude={"pretrained", "lora_rank"})
            return Policy(Seq2Seq(Seq2SeqShape(len(tokenizer), **sizes)), tokenizer.banned)
        from storyray.endings import model_checks
        from storyray.models.huggingface import adapters

        generator = adapters.new_transformer(chosen.pretrained, chosen.lora_rank, tokenizer)
    model_checks.require_reach(settings, generator.max_positions)
    return Policy(generator, tokenizer.banned)


def new_discriminator(
    settings: EndingSettings, policy: Policy, tokenizer: Tokenizer, corpus: Corpus
) -> Discriminator:
    """`tokenizer` is the generator's, and `corpus` is in its tokens."""
    chosen = settings.discriminator
    with seeded(settings.seed, "discriminator"):
        if chosen.encoder is not None:
            from storyray.models.discriminators.encoder import EncoderDiscriminator

            encoder = EncoderDiscriminator.new(
                chosen.encoder, chosen.dropout, chosen.encoder_rate > 0
            )
            return TextDiscriminator(encoder, tokenizer, encoder.tokenizer)
        if settings.generator.pretrained is not None:
            own = Tokenizer.train([_some_sentences(corpus, tokenizer)], settings.tokenizer)
            reader = _lstm(settings, len(own), chosen.embedding or chosen.hidden)
            return TextDiscriminator(reader, tokenizer, own)
        trainable = policy.generator.output_layer[0].detach()
        network = _lstm(settings, len(trainable), chosen.embedding or trainable.shape[1])
    if chosen.embedding is None:
        centred = trainable - trainable.mean(0)
        network.embedding.weight.data.copy_(centred / (centred.std() * trainable.shape[1] ** 0.5))
    return network


def _lstm(settings: EndingSettings, vocabulary: int, embedding: int) -> LstmDiscriminator:
    chosen = settings.discriminator
    return LstmDiscriminator(
        DiscriminatorShape(vocabulary, embedding, chosen.hidden, chosen.echoes, chosen.dropout)
    )


def _some_sentences(corpus: Corpus, tokenizer: Tokenizer) -> list[str]:
    starts = corpus.sentence_starts
    count = min(len(starts) - 1, _SENTENCES_FOR_A_VOCABULARY)
    chosen = np.linspace(0, len(starts) - 2, count).astype(int)
    return [tokenizer.decode(corpus.tokens[starts[n] : starts[n + 1]].tolist()) for n in chosen]
