"""The LSTM Seq2Seq generator (Li et al. 2018, section 2.1), with optional attention and copying."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from storyray.data.tokens import END, PAD, is_word, join, positions_after, previous_tokens
from storyray.models.generator import NEVER, DecoderOutput
from storyray.models.hardware import LOG2_E, dense
from storyray.models.lstm import lstm_over, lstm_step, lstm_with_cell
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
    """The encoded contexts that the decoder attends to. All branches of a context share them."""

    keys: Tensor  # [B, H, S]
    values: Tensor  # [B, S, H]
    offsets: Tensor  # [B, 1 or K, S], NEVER where the decoder may not look


@dataclass(frozen=True)
class Copying:
    """The context tokens that the decoder can copy."""

    tokens: Tensor  # [B, S]
    before: Tensor  # [B, 1, S], the token before each
    keys: Tensor  # [B, E, S]
    offsets: Tensor  # [B, 1 or K, S]
    mentions: Tensor  # [B, S, S], 1 where position j is the first mention of the token at i


class Seq2Seq(nn.Module):
    """An LSTM encoder and an LSTM decoder, with the output layer tied to the embedding.

    With `shared` they are one decoder-only LSTM, so one pass over a story trains every sentence.

    Copying puts the context's positions into the same softmax as the vocabulary (Gu et al. 2016).
    A position scores higher when the token before it is the one just generated, which lets the
    decoder copy an unseen name of several subwords.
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
        """Does nothing: an LSTM needs no preparation."""

    def encode(self, contexts: Tensor) -> "Seq2SeqState":
        mask = contexts != PAD
        if self.shape.shared:
            states, cell = lstm_with_cell(self.decoder, self.embed(contexts), mask)
        else:
            states = lstm_over(self.encoder, self.embed(contexts))
        hidden = _last(states, contexts)
        cell = cell if self.shape.shared else self.bridge(hidden)
        groups = RowGroups(len(contexts), torch.arange(len(contexts), device=contexts.device))
        memory = self._memory(contexts, states, mask[:, None])
        return Seq2SeqState(self, *memory, hidden, cell, groups)

    def teacher_forced(
        self, contexts: Tensor, endings: Tensor, rng_keys: Tensor | None = None
    ) -> DecoderOutput:
        previous = previous_tokens(endings)
        if rng_keys is None and contexts.shape[1]:  # dropout would differ between a group's rows
            distinct, context = contexts.unique_consecutive(dim=0, return_inverse=True)
            if 2 * len(distinct) <= len(contexts):
                return self.encode(distinct).select(context).teacher_forced(previous)
        run = self._run_shared if self.shape.shared else self._run_encoder_decoder
        hidden, attention, copying = run(contexts, previous, rng_keys)
        hidden = dropout(attend(hidden, attention), self.shape.dropout, rng_keys, site=2)
        features = self.features(hidden)
        logits = self.copy_logits(features, previous, copying)
        tokens = (contexts[:, :0] if copying is None else copying.tokens)[:, None].expand_as(logits)
        return DecoderOutput(features.flatten(0, 1), tokens.flatten(0, 1), logits.flatten(0, 1))

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.embedding.weight) * math.sqrt(self.shape.embedding)

    def features(self, hidden: Tensor) -> Tensor:
        features: Tensor = self.norm(dense(hidden, self.project.weight, self.project.bias))
        return features

    def copy_logits(self, features: Tensor, previous: Tensor, copying: Copying | None) -> Tensor:
        """Returns what copying adds to each context token's logit, at its first use: [B, K, S]."""
        if copying is None:
            return features[..., :0]
        continues = previous[..., None] == copying.before
        log_odds = torch.baddbmm(copying.offsets, features, copying.keys)
        log_odds = log_odds + continues * self.continuation(features)
        odds = (log_odds.clamp(-_MAX_LOG_ODDS, _MAX_LOG_ODDS) * LOG2_E).exp2()
        return torch.log1p(odds @ copying.mentions)

    def _run_encoder_decoder(
        self, contexts: Tensor, previous: Tensor, rng_keys: Tensor | None
    ) -> tuple[Tensor, Attention | None, Copying | None]:
        # The encoder runs forwards only, so padding on the right cannot affect a token.
        states = lstm_over(self.encoder, self._inputs(contexts, rng_keys, site=0))
        summary = _last(states, contexts)
        inputs = self._inputs(previous, rng_keys, site=1)
        hidden = lstm_over(self.decoder, inputs, (summary, self.bridge(summary)))
        return hidden, *self._memory(contexts, states, (contexts != PAD)[:, None])

    def _run_shared(
        self, contexts: Tensor, previous: Tensor, rng_keys: Tensor | None
    ) -> tuple[Tensor, Attention | None, Copying | None]:
        text, positions = join(contexts, previous), positions_after(contexts, previous.shape[1])
        states = lstm_over(self.decoder, self._inputs(text, rng_keys, site=0))
        # A token's context is the sentences that ended before it.
        column = torch.arange(text.shape[1], device=text.device)
        horizon = (column * (text == END)).cummax(1).values.gather(1, positions)
        return _gather(states, positions), *self._memory(text, states, column <= horizon[..., None])

    def _inputs(self, tokens: Tensor, rng_keys: Tensor | None, site: int) -> Tensor:
        return dropout(self.embed(tokens), self.shape.dropout, rng_keys, site)

    def _memory(
        self, tokens: Tensor, states: Tensor, visible: Tensor
    ) -> tuple[Attention | None, Copying | None]:
        """Prepares attention and copying over the `tokens` that are `visible` [B, 1 or K, S]."""
        offsets, attention, copying = (~visible * NEVER).to(states.dtype), None, None
        if self.shape.attention:
            scaled = self.attention_keys(states) * (4 / self.shape.hidden**0.5)
            attention = Attention(scaled.mT, states, offsets)
        if self.shape.copying:
            copying = self._copying(tokens, states, offsets)
        return attention, copying

    def _copying(self, tokens: Tensor, states: Tensor, offsets: Tensor) -> Copying:
        # Subtracting a token's row of the output layer from its key gives the odds of copying it
        # against generating it, without computing the logits of the whole vocabulary.
        keys = self.copy_keys(states) - self.embedding(tokens)
        bias = F.embedding(tokens, self.output_bias[:, None]).mT
        same = tokens[:, :, None] == tokens[:, None, :]
        first = same & (same.cumsum(2) == 1) & is_word(tokens)[:, :, None]
        before = previous_tokens(tokens)[:, None]
        return Copying(tokens, before, keys.mT, offsets - bias, first.to(states.dtype))


def _gather(states: Tensor, positions: Tensor) -> Tensor:
    return states.gather(1, positions[..., None].expand(-1, -1, states.shape[2]))


def _last(states: Tensor, contexts: Tensor) -> Tensor:
    return _gather(states, positions_after(contexts, 1) - 1)[:, 0]


def attend(hidden: Tensor, attention: Attention | None) -> Tensor:
    """Appends to each decoder state [B, K, H] its attention over the context."""
    if attention is None:
        return hidden
    weights = torch.baddbmm(attention.offsets, hidden, attention.keys).softmax(-1)
    return torch.cat([hidden, weights @ attention.values], dim=-1)


@dataclass(frozen=True)
class Seq2SeqState:
    network: Seq2Seq
    attention: Attention | None
    copying: Copying | None
    hidden: Tensor  # [N, H]
    cell: Tensor  # [N, H]
    groups: RowGroups

    def step(self, tokens: Tensor) -> tuple["Seq2SeqState", DecoderOutput]:
        network = self.network
        hidden, cell = lstm_step(network.decoder, network.embed(tokens), self.hidden, self.cell)
        return replace(self, hidden=hidden, cell=cell), self._decode(hidden, tokens, self.groups)

    def teacher_forced(self, previous: Tensor) -> DecoderOutput:
        """Takes all the steps of `previous` [N, T] at once, and returns N x T rows."""
        network, groups = self.network, self.groups
        hidden = lstm_over(network.decoder, network.embed(previous), (self.hidden, self.cell))
        per_token = RowGroups.of(groups.contexts, groups.context.repeat_interleave(hidden.shape[1]))
        return self._decode(hidden.flatten(0, 1), previous.flatten(), per_token)

    def _decode(self, hidden: Tensor, tokens: Tensor, groups: RowGroups) -> DecoderOutput:
        network, copying = self.network, self.copying
        features = network.features(groups.rows(attend(groups.grid(hidden), self.attention)))
        sources, logits = tokens[:, None][:, :0], features[:, :0]
        if copying is not None:
            grid = network.copy_logits(groups.grid(features), groups.grid(tokens), copying)
            sources, logits = copying.tokens.index_select(0, groups.context), groups.rows(grid)
        return DecoderOutput(features, sources, logits)

    def select(self, rows: Tensor) -> "Seq2SeqState":
        hidden, cell = (part.index_select(0, rows.flatten()) for part in (self.hidden, self.cell))
        return replace(self, hidden=hidden, cell=cell, groups=self.groups.select(rows))
