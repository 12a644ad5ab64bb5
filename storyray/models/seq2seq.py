"""The LSTM Seq2Seq generator (Li et al. 2018, section 2.1), with optional attention and copying."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from storyray.data.tokens import END, PAD, is_word, join, positions_after, previous_tokens
from storyray.models.generator import NEVER, DecoderOutput
from storyray.models.hardware import LOG2_E, dense
from storyray.models.lstm import lstm_over, lstm_step, lstm_through
from storyray.models.randomness import dropout
from storyray.models.row_groups import RowGroups

_MAX_LOG_ODDS = 30.0  # copying is certain, or out of the question, long before float32 runs out


@dataclass(frozen=True)
class Seq2SeqShape:
    vocabulary: int
    embedding: int
    hidden: int
    shared: bool
    attention: bool
    copying: bool
    dropout: float


@dataclass(frozen=True)
class Attention:
    """What the decoder attends to."""

    keys: Tensor  # [B, H, S]
    values: Tensor  # [B, S, H]
    offsets: Tensor  # [B, 1 or K, S], NEVER where the decoder may not look


@dataclass(frozen=True)
class Copying:
    """What the decoder can copy from."""

    tokens: Tensor  # [B, S]
    before: Tensor  # [B, 1, S], the token before each
    keys: Tensor  # [B, E, S]
    offsets: Tensor  # [B, 1 or K, S]
    mentions: Tensor  # [B, S, S], 1 where position j is the first mention of the token at i


@dataclass(frozen=True)
class Memory:
    """Encoded contexts, shared by every branch that grows from them."""

    attention: Attention | None
    copying: Copying | None


class Seq2Seq(nn.Module):
    """An LSTM encoder and an LSTM decoder, with the output layer tied to the embedding.

    With `shared` they are one LSTM, which writes an ending as it would read on. One pass over a
    story then teaches it every sentence.

    Copying puts the context's positions into the same softmax as the vocabulary (Gu et al. 2016).
    A position scores higher when the token before it is the one just written, which is what
    carries the decoder through a name of several subwords that it has never seen.
    """

    cache_per_token = 0

    def __init__(self, shape: Seq2SeqShape) -> None:
        super().__init__()
        self.shape = shape
        embedding, hidden = shape.embedding, shape.hidden
        self.embedding = nn.Embedding(shape.vocabulary, embedding)
        nn.init.normal_(self.embedding.weight, std=embedding**-0.5)
        self.decoder = nn.LSTM(embedding, hidden, batch_first=True)
        if not shape.shared:
            self.encoder = nn.LSTM(embedding, hidden, batch_first=True)
            self.bridge = nn.Linear(hidden, hidden)
        self.project = nn.Linear(hidden * (2 if shape.attention else 1), embedding)
        self.norm = nn.LayerNorm(embedding)
        self.output_bias = nn.Parameter(torch.zeros(shape.vocabulary))
        if shape.attention:
            self.attention_keys = nn.Linear(hidden, hidden, bias=False)
        if shape.copying:
            self.copy_keys = nn.Linear(hidden, embedding)
            self.continuation = nn.Linear(embedding, 1)
            nn.init.constant_(self.continuation.bias, 3.0)

    @property
    def output_layer(self) -> tuple[Tensor, Tensor]:
        return self.embedding.weight, self.output_bias

    def prepare_for_inference(self) -> None:
        """It has nothing to prepare."""

    def encode(self, contexts: Tensor) -> "Seq2SeqState":
        real = contexts != PAD
        if self.shape.shared:
            states, cell = lstm_through(self.decoder, self.embed(contexts), real)
        else:
            states = lstm_over(self.encoder, self.embed(contexts))
        hidden = _last(states, contexts)
        return Seq2SeqState(
            self,
            self._remember(contexts, states, real[:, None]),
            hidden,
            cell if self.shape.shared else self.bridge(hidden),
            RowGroups(len(contexts), torch.arange(len(contexts), device=contexts.device)),
        )

    def teacher_forced(
        self, contexts: Tensor, endings: Tensor, rng_keys: Tensor | None = None
    ) -> DecoderOutput:
        previous = previous_tokens(endings)
        run = self._read_on if self.shape.shared else self._read_apart
        hidden, memory = run(contexts, previous, rng_keys)
        hidden = dropout(attend(hidden, memory.attention), self.shape.dropout, rng_keys, site=2)
        features = self.features(hidden)
        boosts = self.copy_boosts(features, previous, memory.copying)
        sources = contexts[:, :0] if memory.copying is None else memory.copying.tokens
        boosted = sources[:, None].expand_as(boosts)
        return DecoderOutput(features.flatten(0, 1), boosted.flatten(0, 1), boosts.flatten(0, 1))

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.embedding.weight) * math.sqrt(self.shape.embedding)

    def features(self, hidden: Tensor) -> Tensor:
        features: Tensor = self.norm(dense(hidden, self.project.weight, self.project.bias))
        return features

    def copy_boosts(self, features: Tensor, previous: Tensor, copying: Copying | None) -> Tensor:
        """What copying adds to the logit of each context token, at its first mention: [B, K, S]."""
        if copying is None:
            return features[..., :0]
        continues = previous[..., None] == copying.before
        log_odds = torch.baddbmm(copying.offsets, features, copying.keys)
        log_odds = log_odds + continues * self.continuation(features)
        odds = (log_odds.clamp(-_MAX_LOG_ODDS, _MAX_LOG_ODDS) * LOG2_E).exp2()
        return torch.log1p(odds @ copying.mentions)

    def _read_apart(
        self, contexts: Tensor, previous: Tensor, rng_keys: Tensor | None
    ) -> tuple[Tensor, Memory]:
        # The encoder runs forwards only, so padding on the right cannot reach a real position.
        states = lstm_over(self.encoder, self._inputs(contexts, rng_keys, site=0))
        summary = _last(states, contexts)
        inputs = self._inputs(previous, rng_keys, site=1)
        hidden = lstm_over(self.decoder, inputs, (summary, self.bridge(summary)))
        return hidden, self._remember(contexts, states, (contexts != PAD)[:, None])

    def _read_on(
        self, contexts: Tensor, previous: Tensor, rng_keys: Tensor | None
    ) -> tuple[Tensor, Memory]:
        text, places = join(contexts, previous), positions_after(contexts, previous.shape[1])
        states = lstm_over(self.decoder, self._inputs(text, rng_keys, site=0))
        # A token's context is the sentences that were whole before it.
        column = torch.arange(text.shape[1], device=text.device)
        horizon = (column * (text == END)).cummax(1).values.gather(1, places)
        return _at(states, places), self._remember(text, states, column <= horizon[..., None])

    def _inputs(self, tokens: Tensor, rng_keys: Tensor | None, site: int) -> Tensor:
        return dropout(self.embed(tokens), self.shape.dropout, rng_keys, site)

    def _remember(self, tokens: Tensor, states: Tensor, visible: Tensor) -> Memory:
        """`visible` [B, 1 or K, S] says which of `tokens` the decoder may look at."""
        offsets, attention, copying = (~visible * NEVER).to(states.dtype), None, None
        if self.shape.attention:
            scaled = self.attention_keys(states) * (4 / self.shape.hidden**0.5)
            attention = Attention(scaled.mT, states, offsets)
        if self.shape.copying:
            copying = self._copying(tokens, states, offsets)
        return Memory(attention, copying)

    def _copying(self, tokens: Tensor, states: Tensor, offsets: Tensor) -> Copying:
        # Taking each token's own row of the output layer from its key gives the odds of copying
        # it against writing it, with no look into the V-wide logits.
        keys = self.copy_keys(states) - self.embedding(tokens)
        bias = F.embedding(tokens, self.output_bias[:, None]).mT
        same = tokens[:, :, None] == tokens[:, None, :]
        first = same & (same.cumsum(2) == 1) & is_word(tokens)[:, :, None]
        before = previous_tokens(tokens)[:, None]
        return Copying(tokens, before, keys.mT, offsets - bias, first.to(states.dtype))


def _at(states: Tensor, places: Tensor) -> Tensor:
    return states.gather(1, places[..., None].expand(-1, -1, states.shape[2]))


def _last(states: Tensor, contexts: Tensor) -> Tensor:
    return _at(states, positions_after(contexts, 1) - 1)[:, 0]


def attend(hidden: Tensor, attention: Attention | None) -> Tensor:
    """Decoder states [B, K, H], each followed by what it reads from its context."""
    if attention is None:
        return hidden
    weights = torch.baddbmm(attention.offsets, hidden, attention.keys).softmax(-1)
    return torch.cat([hidden, weights @ attention.values], dim=-1)


@dataclass(frozen=True)
class Seq2SeqState:
    network: Seq2Seq
    memory: Memory
    hidden: Tensor  # [N, H]
    cell: Tensor  # [N, H]
    row_groups: RowGroups

    def step(self, tokens: Tensor) -> tuple["Seq2SeqState", DecoderOutput]:
        network, memory, row_groups = self.network, self.memory, self.row_groups
        hidden, cell = lstm_step(network.decoder, network.embed(tokens), self.hidden, self.cell)
        features = network.features(
            row_groups.rows(attend(row_groups.grid(hidden), memory.attention))
        )
        boosted, boosts = tokens[:, None][:, :0], features[:, :0]
        if memory.copying is not None:
            grid = network.copy_boosts(
                row_groups.grid(features), row_groups.grid(tokens), memory.copying
            )
            boosted = memory.copying.tokens.index_select(0, row_groups.context)
            boosts = row_groups.rows(grid)
        return replace(self, hidden=hidden, cell=cell), DecoderOutput(features, boosted, boosts)

    def select(self, rows: Tensor) -> "Seq2SeqState":
        hidden, cell = (part.index_select(0, rows.flatten()) for part in (self.hidden, self.cell))
        return replace(self, hidden=hidden, cell=cell, row_groups=self.row_groups.select(rows))
