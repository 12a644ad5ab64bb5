"""Builds the untrained generator and discriminator that the settings describe."""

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
    config = settings.generator
    with seeded(settings.seed, "generator"):
        if config.pretrained is None:
            sizes = config.model_dump(exclude={"pretrained", "lora_rank"})
            return Policy(Seq2Seq(Seq2SeqShape(len(tokenizer), **sizes)), tokenizer.banned)
        from storyray.endings import model_checks
        from storyray.models.huggingface import adapters

        generator = adapters.new_transformer(config.pretrained, config.lora_rank, tokenizer)
    model_checks.require_reach(settings, generator.max_positions)
    return adapters.as_policy(generator)


def new_discriminator(
    settings: EndingSettings, policy: Policy, tokenizer: Tokenizer, corpus: Corpus
) -> Discriminator:
    """Builds one of the three kinds. `tokenizer` is the generator's, and encoded `corpus`."""
    config = settings.discriminator
    with seeded(settings.seed, "discriminator"):
        if config.encoder is not None:
            from storyray.models.discriminators.encoder import EncoderDiscriminator

            encoder = EncoderDiscriminator.new(
                config.encoder, config.dropout, config.encoder_rate > 0
            )
            return TextDiscriminator(encoder, tokenizer, encoder.tokenizer)
        if settings.generator.pretrained is not None:
            own_tokenizer = Tokenizer.train(
                [_some_sentences(corpus, tokenizer)], settings.tokenizer
            )
            reader = _lstm(settings, len(own_tokenizer), config.embedding or config.hidden)
            return TextDiscriminator(reader, tokenizer, own_tokenizer)
        embedding = policy.generator.output_layer[0].detach()
        network = _lstm(settings, len(embedding), config.embedding or embedding.shape[1])
    if config.embedding is None:  # start from the generator's embedding
        centred = embedding - embedding.mean(0)
        network.embedding.weight.data.copy_(centred / (centred.std() * embedding.shape[1] ** 0.5))
    return network


def _lstm(settings: EndingSettings, vocabulary: int, embedding: int) -> LstmDiscriminator:
    config = settings.discriminator
    return LstmDiscriminator(
        DiscriminatorShape(vocabulary, embedding, config.hidden, config.echoes, config.dropout)
    )


def _some_sentences(corpus: Corpus, tokenizer: Tokenizer) -> list[str]:
    """Decodes evenly spaced sentences, from which the discriminator learns its own tokenizer."""
    starts = corpus.sentence_starts
    count = min(len(starts) - 1, _SENTENCES_FOR_A_VOCABULARY)
    rows = np.linspace(0, len(starts) - 2, count).astype(int)
    return [tokenizer.decode(corpus.tokens[starts[n] : starts[n + 1]].tolist()) for n in rows]
