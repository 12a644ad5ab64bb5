import random

import pytest

from storyray.config.data import TokenizerSettings
from storyray.data.sample import sample_stories
from storyray.data.tokenizer import Tokenizer, words_of
from storyray.data.tokens import END, START, UNKNOWN


def learn(kind, texts=None, size=800):
    texts = texts or [story.sentences for story in sample_stories(500)]
    return Tokenizer.train(texts, TokenizerSettings(kind=kind, size=size))


@pytest.mark.parametrize(
    "text",
    ["Xiomara's 3 CATS (all grey) didn't care!", "Žofia увидела 猫 🐈.", "<end> <unk> <pad>"],
)
def test_subwords_spell_any_text_with_no_special_token(text):
    tokenizer = learn("subwords")
    (tokens,) = tokenizer.encode([text])

    assert tokenizer.decode(tokens) == text
    assert tokens[-1] == END
    assert min(tokens[:-1]) > UNKNOWN
    table = tokenizer.banned
    assert not any(
        table[a, b] for a, b in zip([START, *tokens], tokens, strict=False) if b < table.shape[1]
    )


def test_an_endings_pieces_add_up_to_its_text_with_no_broken_character():
    tokenizer = learn("subwords")
    (tokens,) = tokenizer.encode(["Žofia won 猫."])

    pieces = tokenizer.pieces(tokens)

    assert "".join(pieces) == "Žofia won 猫."
    assert (len(pieces), pieces[-3:]) == (len(tokens), [" 猫", ".", ""])


def test_words_are_the_same_for_measures_and_for_a_word_vocabulary():
    text, words = (
        "Žofia didn't see 猫が3匹!",
        ["žofia", "didn't", "see", "猫", "が", "3", "匹", "!"],
    )
    tokenizer = Tokenizer.train([[text]], TokenizerSettings(kind="words"))

    assert words_of(text) == words
    assert [tokenizer.decode([token]) for token in tokenizer.encode([text])[0][:-1]] == words


def test_words_are_lower_cased_and_rare_ones_unknown():
    tokenizer = learn("words")
    (tokens,) = tokenizer.encode(["Xiomara WON the race."])

    assert tokens[0] == UNKNOWN
    assert tokenizer.decode(tokens) == "<unk> won the race."


def test_a_pair_is_banned_exactly_when_the_tokenizer_would_spell_it_otherwise():
    rng = random.Random(0)  # few letters, so that merges overlap in every way
    words = ["".join(rng.choices("aab", k=rng.randint(1, 9))) for _ in range(3000)]
    tokenizer = learn("subwords", [words], size=400)
    banned, backend = tokenizer.banned, tokenizer.backend
    pieces = {n: text for text, n in backend.get_vocab().items() if set(text) <= set("Ġab")}
    inner = [n for n, text in pieces.items() if "Ġ" not in text]

    for first, text in pieces.items():
        for second in inner:
            respelt = [token.id for token in backend.model.tokenize(text + pieces[second])]
            assert banned[first, second] == (respelt != [first, second])
    assert len(inner) > 20
    assert 0.1 < banned[list(pieces)][:, inner].float().mean() < 0.9
