"""Seeded properties of the readers and the tokenizers, over text that nobody chose."""

import csv
import io
import json
import random

import pytest

from storyray import StoryrayError, read_stories
from storyray.config.data import TokenizerSettings
from storyray.data.sentences import split_text
from storyray.data.story import clean
from storyray.data.tokenizer import Tokenizer
from storyray.data.tokens import END, UNKNOWN
from storyray.models.huggingface.tokenizer import load_pretrained_tokenizer

WORDS = (
    *["the", "cat", "ran", "Zoë", "naïve", "Ελένη", "Иван", "猫", "בית", "🙂", "it's"],
    *[
        "007",
        "1e5",
        "NA",
        "null",
        "NaN",
        "TRUE",
        "=1+1",
        '"so"',
        "a,b",
        "c;d",
        "e|f",
        "<end>",
        "<s>",
        "\\n",
        "(x)",
        "[y]",
        "Dr.",
        "e.g.",
        "...",
    ],
)


def sentence(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, 7))) + rng.choice([".", "!", '?"', ""])


def stories(rng):
    return [
        tuple(sentence(rng) for _ in range(rng.randint(2, 5))) for _ in range(rng.randint(1, 9))
    ]


def as_table(rng, originals):
    """As a spreadsheet might save it."""
    spell = rng.choice(["sentence{}", "Sentence {}", "SENTENCE_{}", "InputSentence{}"]).format
    names = [*map(spell, range(1, 6)), *rng.sample(["id", "notes", "Titre"], rng.randint(0, 3))]
    order = rng.sample(range(len(names)), len(names))
    rows = [[*story, *[""] * (5 - len(story)), "7", "a note", "NA"] for story in originals]
    rows = [[row[place] for place in order] for row in (names, *rows)]
    for _ in range(rng.randint(0, 3)):
        rows.insert(rng.randint(0, len(rows)), rng.choice([[], [""] * len(names)]))
    rows[:0] = rng.choice([[], [["Our stories, 2027"]]])
    text = io.StringIO()
    how = {"delimiter": rng.choice(",;\t|"), "lineterminator": rng.choice(["\n", "\r\n"])}
    csv.writer(text, quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), **how).writerows(rows)
    return rng.choice([".csv", ".CSV", ".tsv", ".txt"]), text.getvalue()


def as_json(rng, originals):
    key, escaped = rng.choice(["sentences", "Sentences", "story"]), rng.random() < 0.5
    records = [{"id": 7, key: story} for story in originals]
    if rng.random() < 0.5:
        return ".json", json.dumps(records, ensure_ascii=escaped, indent=rng.choice([None, 2]))
    lines = (json.dumps(record, ensure_ascii=escaped) for record in records)
    return ".jsonl", rng.choice(["\n", "\r\n", "\n\n"]).join(lines)


def as_story_file(rng, originals):
    lines = ("".join(f"{n} {text}\r\n" for n, text in enumerate(story)) for story in originals)
    return ".story", rng.choice(["###\r\n", "\n###\n\n"]).join(lines)


def saved(rng, save, folder):
    originals = stories(rng)
    suffix, text = save(rng, originals)
    file = folder / (rng.choice(["s", "my stories (2) [final]", "récits*"]) + suffix)
    file.write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig"])))
    return originals, file


@pytest.mark.parametrize("save", [as_table, as_json, as_story_file])
def test_any_stories_saved_in_any_way_are_read_back(tmp_path, save):
    for seed in range(200):
        originals, file = saved(random.Random(seed), save, tmp_path)
        assert [story.sentences for story in read_stories(file)] == originals, seed


@pytest.mark.parametrize("save", [as_table, as_json, as_story_file])
def test_a_mangled_file_gives_printable_stories_or_an_error_that_names_it(tmp_path, save):
    refused = []
    for seed in range(300):
        _, file = saved(rng := random.Random(seed), save, tmp_path)
        content = bytearray(file.read_bytes())
        for place in rng.choices(range(len(content)), k=rng.randint(1, 3)):
            content[place : place + rng.randint(0, 3)] = rng.choices(b'"\n\r,\t\0\x1b\xff[{', k=1)
        file.write_bytes(content)
        try:
            loaded = list(read_stories(file))
        except StoryrayError as error:
            refused.append(file.name in str(error))
        else:
            assert all(text.isprintable() for story in loaded for text in story.sentences), seed
    assert all(refused)
    assert 30 < len(refused) < 290


def test_splitting_into_sentences_loses_and_adds_nothing():
    for seed in range(500):
        text = " ".join(stories(random.Random(seed))[0])
        assert " ".join(split_text(text)) == text
        assert clean(text, "") == text


@pytest.mark.parametrize("kind", ["learned", "borrowed"])
def test_subwords_give_back_any_sentence_with_one_end_and_no_marker(hub, kind):
    rng = random.Random(0)
    seen = [sentence(rng) for _ in range(50)]
    tokenizer = Tokenizer.train([seen], TokenizerSettings(size=400))
    if kind == "borrowed":
        tokenizer = load_pretrained_tokenizer(str(hub / "gpt2"))
    noise = ("".join(chr(rng.randint(33, 0xD7FF)) for _ in range(9)) for _ in range(200))
    texts = [clean(text, "") for text in (*noise, *(sentence(rng) for _ in range(200)))]

    for text, tokens in zip(texts, tokenizer.encode(texts), strict=True):
        assert tokenizer.decode(tokens) == "".join(tokenizer.pieces(tokens)) == text
        assert tokens[-1] == END
        assert min(tokens[:-1]) > UNKNOWN
