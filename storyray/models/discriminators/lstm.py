"""The paper's discriminator, whose word level is an LSTM."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from storyray.data.tokens import is_word
from storyray.models.discriminators import base
from storyray.models.discriminators.base import ContextEncoding, human_probability
from storyray.models.lstm import lstm_over, lstm_step
from storyray.models.randomness import dropout
from storyray.models.rollouts import advance_trie, count_forked, count_rollouts, trie_roots

_FLOOR = -1.0  # below every output of an LSTM, so it never wins a maximum


@dataclass(frozen=True)
class DiscriminatorShape:
    vocabulary: int
    embedding: int
    hidden: int
    echoes: bool
    dropout: float


class LstmDiscriminator(base.HierarchicalDiscriminator):
    """Encodes each sentence with a max-pooled LSTM.

    Only words are pooled, so padding and END cannot reveal whether a person wrote an ending.
    Both levels run forwards, which lets branches fork from a prefix's state.

    With `echoes`, an ending's token is marked when the context has it, and when the ending already
    does. An LSTM would need far more stories to learn either for itself.
    """

    static = True

    def __init__(self, shape: DiscriminatorShape) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = nn.Embedding(shape.vocabulary, shape.embedding)
        nn.init.normal_(self.embedding.weight, std=shape.embedding**-0.5)
        self.words = nn.LSTM(shape.embedding, shape.hidden, batch_first=True)
        self._add_story_level(shape.hidden)
        if shape.echoes:
            self.marks = nn.Embedding(4, shape.embedding, padding_idx=0)

    def config(self) -> dict[str, Any]:
        return {"shape": asdict(self.shape)}

    def encode_contexts(self, sentences: Tensor, rng_keys: Tensor | None = None) -> ContextEncoding:
        context = super().encode_contexts(sentences, rng_keys)
        mentioned = context.mentioned.new_zeros(len(sentences), self.shape.vocabulary)
        return replace(context, mentioned=mentioned.scatter_(1, sentences.flatten(1), True))

    def classify_endings(
        self, context: ContextEncoding, endings: Tensor, rng_keys: Tensor | None = None
    ) -> Tensor:
        return super().classify_endings(context, self._marked(endings, context), rng_keys)

    @torch.no_grad()
    def score_branches(self, sentences: Tensor, tokens: Tensor, stride: int, merge: bool) -> Tensor:
        """Walks the trie of the branches, so that a shared prefix is encoded once."""
        context = self.encode_contexts(sentences)
        story, expected, tokens = context.story, context.expected, self._marked(tokens, context)
        hidden = cell = torch.zeros_like(story)
        vectors = [torch.full_like(story, _FLOOR)]  # for each level, its nodes' running maxima
        nodes = leaves = trie_roots(tokens)  # a branch's leaf is the node of its last word
        words, offset = is_word(tokens), len(story)
        for depth in range(tokens.shape[2]):
            forked = count_forked(depth, count_rollouts(tokens, stride), stride)
            level = advance_trie(nodes, tokens[:, :, depth], forked, merge)
            if len(level.tokens) == 0:
                break
            parents, nodes = level.parents.flatten(), level.nodes
            hidden, cell = hidden.index_select(0, parents), cell.index_select(0, parents)
            hidden, cell = lstm_step(self.words, self._embed(level.tokens), hidden, cell)
            vectors.append(torch.maximum(vectors[-1].index_select(0, parents), hidden))
            leaves = torch.where(words[:, :, depth], offset + nodes, leaves)
            offset += len(level.tokens)

        rows, leaves, inverse = trie_roots(tokens).flatten(), leaves.flatten(), None
        if merge:  # identical completions need one score
            leaves, inverse = torch.unique(leaves, return_inverse=True)
            rows = torch.empty_like(leaves).scatter_(0, inverse, rows)
        endings = self.norm(torch.cat(vectors).index_select(0, leaves))
        scores = human_probability(self._classify(story[rows], expected[rows], endings))
        return (scores if inverse is None else scores[inverse]).view(tokens.shape[:2])

    def _marked(self, endings: Tensor, context: ContextEncoding) -> Tensor:
        """Adds V to each token that its context has, and 2V to each that its prefix has."""
        if not self.shape.echoes:
            return endings
        mentioned = context.mentioned.gather(1, endings.flatten(1)).view_as(endings)
        repeated = (endings[..., :, None] == endings[..., None, :]).tril(-1).any(-1)
        return endings + (mentioned + 2 * repeated) * is_word(endings) * self.shape.vocabulary

    def _embed(self, tokens: Tensor) -> Tensor:
        vocabulary = self.shape.vocabulary
        inputs: Tensor = self.embedding(tokens % vocabulary) * math.sqrt(self.shape.embedding)
        return inputs + self.marks(tokens // vocabulary) if self.shape.echoes else inputs

    def _encode_sentences(self, tokens: Tensor, rng_keys: Tensor | None) -> Tensor:
        inputs = dropout(self._embed(tokens), self.shape.dropout, rng_keys, site=0)
        states = lstm_over(self.words, inputs.flatten(0, 1))
        states = torch.where(is_word(tokens).flatten(0, 1)[..., None], states, _FLOOR)
        vectors: Tensor = self.norm(states.max(1).values.unflatten(0, tokens.shape[:2]))
        return vectors
