"""The hierarchical discriminator (Li et al. 2018, section 2.2)."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from storyray.models.branches import descend, forked_by, rollouts_in, roots
from storyray.models.hardware import dense
from storyray.models.randomness import dropout
from storyray.models.recurrent import lstm_over, lstm_step
from storyray.models.tokens import is_word

GENERATED, HUMAN = 0, 1
_FLOOR = -1.0  # below every output of an LSTM, so it never wins a maximum


@dataclass(frozen=True)
class DiscriminatorShape:
    vocabulary: int
    embedding: int
    hidden: int
    echoes: bool
    dropout: float


@dataclass(frozen=True)
class Setup:
    """What the discriminator makes of contexts, before it reads any ending."""

    story: Tensor  # [B, H], the sentence level's state
    expected: Tensor  # [B, H], what an ending is compared with
    mentioned: Tensor  # [B, V], the tokens that each context has; V is 0 where nothing is marked

    def __getitem__(self, rows: Tensor) -> "Setup":
        return Setup(self.story[rows], self.expected[rows], self.mentioned[rows])


class Discriminator(nn.Module):
    """What training, scorers and evaluation need. Calling it gives class logits [B, K, 2] for K
    `endings` [B, K, T] of each context [B, sentences, words], with dropout under `keys` [B]."""

    static = False
    """Whether `score_branches` can run without merging, in shapes that are known ahead."""

    def score_branches(self, sentences: Tensor, tokens: Tensor, stride: int, merge: bool) -> Tensor:
        """R+ [B, P] for the `tokens` of `Branches`."""
        raise NotImplementedError

    def notes(self) -> dict[str, Any]:
        """All that it is built from, as JSON."""
        raise NotImplementedError

    def stored(self) -> dict[str, Tensor]:
        """Its parameters, frozen or not, under their names in a run."""
        return dict(self.named_parameters())

    def pretrained(self) -> list[Tensor]:
        """The parameters that came trained, and so learn at a rate of their own."""
        return []


class Hierarchy(Discriminator):
    """The story level: a GRU over sentence vectors, and two classes. Subclasses read sentences."""

    def forward(self, sentences: Tensor, endings: Tensor, keys: Tensor | None = None) -> Tensor:
        return self.judge(self.read_contexts(sentences, keys), endings, keys)

    def read_contexts(self, sentences: Tensor, keys: Tensor | None = None) -> Setup:
        vectors = self._read_sentences(sentences, keys)
        real = is_word(sentences).any(2, keepdim=True)
        story = torch.zeros_like(vectors[:, 0])
        for index in range(sentences.shape[1]):
            story = torch.where(real[:, index], self.story(vectors[:, index], story), story)
        mean = (vectors * real).sum(1) / real.sum(1).clamp(min=1)
        expected = mean + self.expectation(torch.cat([story, mean], dim=1))
        return Setup(story, expected, real.new_zeros(len(story), 0))

    def judge(self, setup: Setup, endings: Tensor, keys: Tensor | None = None) -> Tensor:
        vectors = self._read_sentences(endings, keys)
        story, expected = (
            part[:, None].expand_as(vectors) for part in (setup.story, setup.expected)
        )
        logits = self._classify(*(part.flatten(0, 1) for part in (story, expected, vectors)))
        return logits.view(*endings.shape[:2], 2)

    def _add_story_level(self, width: int) -> None:
        self.norm = nn.LayerNorm(width)
        self.story = nn.GRUCell(width, width)
        self.expectation = nn.Linear(2 * width, width)
        self.mix = nn.Linear(2 * width, width)
        self.classes = nn.Linear(width, 2)

    def _read_sentences(self, tokens: Tensor, keys: Tensor | None) -> Tensor:
        """[B, K, words] to [B, K, H]."""
        raise NotImplementedError

    def _classify(self, story: Tensor, expected: Tensor, endings: Tensor) -> Tensor:
        # The product compares an ending with its context directly. A recurrent step alone is
        # slow to learn that, and judges little but style.
        whole = torch.cat([self.story(endings, story), expected * endings], dim=1)
        logits: Tensor = self.classes(F.gelu(dense(whole, self.mix.weight, self.mix.bias)))
        return logits


class LstmDiscriminator(Hierarchy):
    """Words into sentences with a max-pooled LSTM.

    It reads words only. Padding and END never reach it, so they cannot give an ending's author
    away. Both levels run forwards, which lets branches fork from a prefix's state.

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

    def notes(self) -> dict[str, Any]:
        return {"shape": asdict(self.shape)}

    def read_contexts(self, sentences: Tensor, keys: Tensor | None = None) -> Setup:
        setup = super().read_contexts(sentences, keys)
        mentioned = setup.mentioned.new_zeros(len(sentences), self.shape.vocabulary)
        return replace(setup, mentioned=mentioned.scatter_(1, sentences.flatten(1), True))

    def judge(self, setup: Setup, endings: Tensor, keys: Tensor | None = None) -> Tensor:
        return super().judge(setup, self._marked(endings, setup), keys)

    @torch.no_grad()
    def score_branches(self, sentences: Tensor, tokens: Tensor, stride: int, merge: bool) -> Tensor:
        """It reads each shared prefix once."""
        setup = self.read_contexts(sentences)
        story, expected, tokens = setup.story, setup.expected, self._marked(tokens, setup)
        hidden = cell = torch.zeros_like(story)
        vectors = [torch.full_like(story, _FLOOR)]  # for each level, its nodes' running maxima
        nodes = leaves = roots(tokens)  # a branch's leaf is the node of its last word
        words, seen = is_word(tokens), len(story)
        for depth in range(tokens.shape[2]):
            forked = forked_by(depth, rollouts_in(tokens, stride), stride)
            level = descend(nodes, tokens[:, :, depth], forked, merge)
            if len(level.tokens) == 0:
                break
            parents, nodes = level.parents.flatten(), level.nodes
            hidden, cell = lstm_step(
                self.words,
                self._embed(level.tokens),
                hidden.index_select(0, parents),
                cell.index_select(0, parents),
            )
            vectors.append(torch.maximum(vectors[-1].index_select(0, parents), hidden))
            leaves = torch.where(words[:, :, depth], seen + nodes, leaves)
            seen += len(level.tokens)

        rows, leaves, copies = roots(tokens).flatten(), leaves.flatten(), None
        if merge:  # identical completions need one score
            leaves, copies = torch.unique(leaves, return_inverse=True)
            rows = torch.empty_like(leaves).scatter_(0, copies, rows)
        endings = self.norm(torch.cat(vectors).index_select(0, leaves))
        scores = human_probability(self._classify(story[rows], expected[rows], endings))
        return (scores if copies is None else scores[copies]).view(tokens.shape[:2])

    def _marked(self, endings: Tensor, setup: Setup) -> Tensor:
        """`endings` [B, K, T] plus V times each token's mark, which its prefix alone decides."""
        if not self.shape.echoes:
            return endings
        mentioned = setup.mentioned.gather(1, endings.flatten(1)).view_as(endings)
        repeated = (endings[..., :, None] == endings[..., None, :]).tril(-1).any(-1)
        return endings + (mentioned + 2 * repeated) * is_word(endings) * self.shape.vocabulary

    def _embed(self, tokens: Tensor) -> Tensor:
        vocabulary = self.shape.vocabulary
        inputs: Tensor = self.embedding(tokens % vocabulary) * math.sqrt(self.shape.embedding)
        return inputs + self.marks(tokens // vocabulary) if self.shape.echoes else inputs

    def _read_sentences(self, tokens: Tensor, keys: Tensor | None) -> Tensor:
        inputs = dropout(self._embed(tokens), self.shape.dropout, keys, site=0)
        states = lstm_over(self.words, inputs.flatten(0, 1))
        states = torch.where(is_word(tokens).flatten(0, 1)[..., None], states, _FLOOR)
        vectors: Tensor = self.norm(states.max(1).values.unflatten(0, tokens.shape[:2]))
        return vectors


def human_probability(logits: Tensor) -> Tensor:
    """R+({X, Y}): the probability that a person wrote the ending."""
    return logits.float().softmax(-1)[..., HUMAN]
