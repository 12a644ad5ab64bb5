import torch
import torch.nn.functional as F
from torch.testing import assert_close

from storyray.data.tokens import END, PAD, START, split_sentences
from tests import toy
from tests.toy import A, B, C


def test_contexts_split_into_their_sentences():
    assert split_sentences(toy.make_contexts()).tolist() == [
        [[A, B, PAD], [C, C, A], [PAD, PAD, PAD]],
        [[C, PAD, PAD], [PAD, PAD, PAD], [PAD, PAD, PAD]],
        [[B, PAD, PAD], [A, PAD, PAD], [B, PAD, PAD]],
    ]


def test_markers_and_padding_give_nothing_away(device):
    network, sentences = toy.make_discriminator(device), split_sentences(toy.make_contexts(device))
    closed, cut = (torch.tensor([[form]] * 3, device=device) for form in ([A, C, END, PAD], [A, C]))

    assert_close(network(F.pad(sentences, (0, 4, 0, 2)), closed), network(sentences, cut))


def test_the_score_depends_on_the_order_of_words_and_of_sentences(device):
    network = toy.make_discriminator(device)
    orders = torch.tensor([[START, A, END, B, END], [START, B, END, A, END]], device=device)
    endings = torch.tensor([[[A, C], [C, A]]] * 2, device=device)

    logits = network(split_sentences(orders), endings)[..., 0].flatten()

    assert logits.sort().values.diff().min() > 1e-3


def test_tokens_are_marked_when_their_context_has_them_and_when_they_repeat(device):
    network, contexts = toy.make_discriminator(device), toy.make_contexts(device)[1:]
    encoded = network.encode_contexts(split_sentences(contexts))  # of C, and of A and B
    endings = torch.tensor([[[A, C, A, C, END, PAD, PAD]]] * 2, device=device)

    marks = network._marked(endings, encoded) // network.shape.vocabulary

    assert marks[:, 0].tolist() == [[0, 1, 2, 3, 0, 0, 0], [1, 0, 3, 2, 0, 0, 0]]
