"""The forms in which people save stories: each is read rightly, or the refusal settles it."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import textwrap
import zipfile

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from storyray import StoryrayError, read_stories
from storyray.data.reading import data_settings, read_whole_stories
from storyray.data.records import as_record
from tests.data.files import first_advice, read, write

TITLES = ["The Lost Oar", "A Goat at School", "Rain"]
STORIES = [
    ["Zoë dropped an oar.", "It drifted off.", "A swan pushed it back.", "She rowed home."],
    ["A goat came to school.", "It ate a map.", '"Is that France?" Bo asks.', "It was."],
    ["It rained for a week.", "The cellar filled.", "We fetched the canoe.", "Nobody minded."],
]
TEXTS = [" ".join(story) for story in STORIES]
HALVES = [(" ".join(story[:2]), " ".join(story[2:])) for story in STORIES]
PARAGRAPHS = ["\n\n".join(halves) for halves in HALVES]
PAIRS = [(" ".join(story[:-1]), story[-1]) for story in STORIES]
TITLED = list(zip(TITLES, PARAGRAPHS, strict=True))
ROWS = [(f"tale-{n}", text) for n, story in enumerate(STORIES) for text in story]


def table(header, rows, encoding="utf-8"):
    csv.writer(text := io.StringIO()).writerows([header.split(","), *rows])
    return text.getvalue().encode(encoding)


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.active.append(["These notes are no table of stories."])
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def chat(*texts, role="role", content="content", speakers=("user", "assistant")):
    return [{role: speakers[n % 2], content: text} for n, text in enumerate(texts)]


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


def wrapped(text):
    return "\n\n".join(textwrap.fill(paragraph, 16) for paragraph in text.split("\n\n"))


def picture_book(title, story):
    pages = [
        title,
        f"*{story[0]}*",
        f"![An oar](oar.png)\n{story[1]}\n\n- 2 -",
        " ".join(story[2:]),
    ]
    credits = "* License: [CC-BY]\n* Text: A. Writer\n* Illustration: B, C..\n* Reading age: 5\n"
    return "\n\n##\n".join([f"---\nlang: en\n---\n# {title}", *pages, "- The End -", credits])


CSV = table("id,text", enumerate(TEXTS))
CLEAR = {
    "s.csv.gz": gzip.compress(CSV),
    "s.CSV.bz2": bz2.compress(CSV),
    "s.txt.xz": lzma.compress("\n".join(TEXTS).encode()),
    "s.csv.zst": pa.compress(CSV, "zstd", asbytes=True),
    "s.zip": zipped({"a/1.txt": TEXTS[0], "a/b/2.csv": table("text", zip(TEXTS[1:]))}),
    "s.xlsx": workbook(
        a=[["Ours"], [], ["id", "Text"], [1, TEXTS[0]]], b=zip(["story", *TEXTS[1:]])
    ),
    "columns.json": json.dumps({"text": TEXTS}),
    "pairs.json": json.dumps(pd.DataFrame(PAIRS, columns=["context", "ending"]).to_dict("list")),
    "pandas.json": pd.DataFrame({"id": [7, 8, 9], "text": TEXTS}).to_json(indent=2),
    "pandas split.json": pd.DataFrame({"text": TEXTS}).to_json(orient="split"),
    "pandas index.json": pd.DataFrame({"text": TEXTS}).to_json(orient="index"),
    "wrapper.json": json.dumps({"version": 2, "data": [{"story": s} for s in STORIES]}, indent=1),
    "paragraphs.csv": table("text", ([f"{wrapped(text)}\n\nTHE END"] for text in PARAGRAPHS)),
    "tokens.csv": table("text", [["<|endoftext|>".join(TEXTS[:2])], [f"<s>{TEXTS[2]}</s>"]]),
    "formula.jsonl": [[*story, "The end."] for story in STORIES],
    "completion.jsonl": [
        {"prompt": c, "completion": e, "text": f"Q: {c} A: {e}"} for c, e in PAIRS
    ],
    "prompt.jsonl": [{"prompt": first, "story": second} for first, second in HALVES],
    "prompt twice.jsonl": [{"prompt": story[0], "text": " ".join(story)} for story in STORIES],
    "chat.jsonl": [{"prompt": story[0], "messages": chat(*story)} for story in STORIES],
    "bare chat.jsonl": [chat(c, [{"type": "text", "text": e}]) for c, e in PAIRS],
    "other chat.jsonl": [
        {"conversations": chat(*pair, role="from", content="value", speakers=("human", "gpt"))}
        for pair in PAIRS
    ],
    "chat pairs.jsonl": [{"prompt": chat(c), "completion": chat("", e)[1:]} for c, e in PAIRS],
    **{
        f"rule {n}.txt": f"\n{rule}\n".join("\n".join(story) for story in STORIES)
        for n, rule in enumerate(["---", "\n* * *\n", "=====", "%", "⁂", "###", "<sep>"])
    },
    "rules and titles.txt": "".join(f"~~~\n{t}\n~~~\n\n{wrapped(text)}\n" for t, text in TITLED),
    "rules.md": "\n---\n".join(f"# {title}\n{text}" for title, text in TITLED),
    "titled paragraphs.txt": "\n\n".join(map("\n".join, zip(TITLES, TEXTS, strict=True))),
    "token lines.txt": "\n<|endoftext|>\n".join(map("\n* * *\n".join, HALVES)),
    "inline tokens.txt": " <|endoftext|>".join(TEXTS),
    "framed.txt": "".join(f"<|startoftext|>{text}<|endoftext|>\n" for text in PARAGRAPHS),
    "newlines.txt": "\n".join(map(" <newline> <newline> ".join, HALVES)),
    "escapes.txt": "\n".join(map("\\n\\n".join, HALVES)),
    "markers.txt": "\n".join(map(" </s> <P> ".join, STORIES)),
    "quoted tabs.txt": "\n".join("\t".join(map(quoted, story)) for story in STORIES),
    "tabs.txt": "\n".join(map("\t".join, STORIES)),
}


@pytest.mark.parametrize("name", CLEAR)
def test_a_clear_form_needs_no_setting(tmp_path, name):
    assert read(write(tmp_path, {name: CLEAR[name]})) == STORIES


AMBIGUOUS = {
    "data.story_per=file": {f"{n}.txt": text for n, text in enumerate(PARAGRAPHS)},
    "data.story_per=file, titles": {
        f"{n}/{title}.txt": f"{title}\nby Ada Quill\n\n{wrapped(text)}\n\nThe End\n"
        for n, (title, text) in enumerate(TITLED)
    },
    "data.story_per=file, lines": {f"{n}.txt": "\n".join(h) for n, h in enumerate(HALVES)},
    "data.story_per=file, scenes": {
        f"{n}.txt": f"Tale {n}\n\n" + "\n***\n".join(h) for n, h in enumerate(HALVES)
    },
    "data.story_per=file, books": {
        f"{n}.md": picture_book(TITLES[n], story) for n, story in enumerate(STORIES)
    },
    "data.story_per=paragraph": {"s.txt": "\n\n".join(map("\n".join, HALVES))},
    "data.separator=^[A-Z][^a-z.!?]+$": {
        "s.txt": "".join(f"{title.upper()}\n\n{wrapped(text)}\n\n" for title, text in TITLED)
    },
    "data.separator=^[^.!?]{1,16}$": {"s.txt": "".join(f"{t}\n\n{x}\n\n" for t, x in TITLED)},
    "data.separator=^#": {"s.md": "# Tales\n" + "".join(f"\n## {t}\n\n{x}\n" for t, x in TITLED)},
    r"data.separator=\n{3,}": {"s.txt": "\n\n\n".join(PARAGRAPHS)},
    "data.columns.ending=How it ends": {"s.csv": table("context,How it ends", PAIRS)},
    "data.columns.ending=conclusion": {"s.csv": table("story,conclusion", PAIRS)},
    "data.columns.ending=text": {"s.jsonl": [{"context": c, "text": e} for c, e in PAIRS]},
    "data.columns.context=opening": {"s.csv": table("opening,story", HALVES)},
    "data.columns.context=a": {"s.csv": table("a,b", PAIRS)},
    "data.columns.text=story": {"s.csv": table("story,ending", ((t, "happy") for t in TEXTS))},
    "data.columns.text=story, 0": {"s.jsonl": [{"story": text, "ending": 0} for text in TEXTS]},
    "data.columns.text=body": {"s.xlsx": workbook(a=[["id", "body"], *enumerate(TEXTS)])},
    "data.columns.text=story, stops": {
        "s.csv": table("story,ending", [*zip(TEXTS * 2, ["Sad.", "Glad."] * 3, strict=True)])
    },
    "data.columns.group=book": {"s.csv": table("book,sentence", ROWS)},
    r"data.separator=^\d+[.)]\s": {"s.txt": "".join(f"1. {t}\n\n{x}\n\n" for t, x in TITLED)},
    "data.story_per=file, odd titles": {
        "1 who-lost-it.txt": f"Who lost it?\n\n{PARAGRAPHS[0]}",
        "2.md": f"A goat.\n=======\n\n{PARAGRAPHS[1]}",
        "3.txt": f"The week when it rained\n{PARAGRAPHS[2]}",
    },
    "data.columns.group=tale": {"s.csv": table("tale,text", ROWS)},
    "data.columns.group=doc_id, shuffled": {
        "s.csv": table(
            "doc_id,line,text",
            ((n, line, STORIES[n][line]) for line in (2, 0, 3, 1) for n in range(3)),
        )
    },
    "data.columns.group=title, paragraphs": {
        "s.csv": table("title,text", ((TITLES[n], text) for n in range(3) for text in HALVES[n]))
    },
    "data.columns.group=id, merged": {
        "s.csv": table("id,text", (("" if n % 4 else i, text) for n, (i, text) in enumerate(ROWS)))
    },
    "data.encoding=cp1252": {"s.csv": table("text", zip(TEXTS), "cp1252")},
    "data.encoding=utf-16": {"s.txt": "\n".join(TEXTS).encode("utf-16")},
}


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_an_ambiguous_form_is_refused_with_the_setting_that_reads_it(tmp_path, case):
    data = write(tmp_path, AMBIGUOUS[case])

    advice = first_advice(data)

    assert advice[0] == case.split(", ")[0]
    assert read(data, *advice) == STORIES * (2 if "stops" in case else 1)


@pytest.mark.parametrize(
    "separator", ["---", "###", "***", r"Story \d+", "^Story", "[S].*", "'###'"]
)
def test_a_separator_is_a_pattern_or_the_line_itself(tmp_path, separator):
    line = "Story 2" if "S" in separator else separator.strip("'")
    data = write(tmp_path, {"s.txt": f"\n{line}\n".join(map("\n~\n".join, HALVES))})

    assert read(data, f"data.separator={separator}") == STORIES
    with pytest.raises(StoryrayError, match="no line matches"):
        read(data, "data.separator=Tale")


IN_MEMORY = {
    "texts": lambda: TEXTS,
    "sentences": lambda: tuple(map(tuple, STORIES)),
    "generator": lambda: ({"context": context, "ending": ending} for context, ending in PAIRS),
    "array": lambda: np.array(TEXTS),
    "columns": lambda: {"text": TEXTS},
    "series": lambda: pd.Series(TEXTS),
    "frame": lambda: pd.DataFrame({"sentences": map(np.array, STORIES), 0: [pd.NA, pd.NaT, 1]}),
    "arrow": lambda: pa.table({"text": TEXTS}),
    "dataset": lambda: datasets.Dataset.from_dict({"messages": [chat(*pair) for pair in PAIRS]}),
    "stories": lambda: read_stories(TEXTS),
    "shown": lambda: [as_record(story) for story in read_whole_stories(TEXTS)],
}


@pytest.mark.parametrize("kind", IN_MEMORY)
def test_stories_in_memory_are_read_as_files_are(kind):
    assert read(IN_MEMORY[kind]()) == STORIES


@pytest.mark.parametrize(
    ("data", "overrides", "message"),
    [
        (7, [], "the int in memory: expected a list of stories"),
        ([], [], "the list in memory: it holds no stories"),
        ({"context": ["A b."], "ending": []}, [], "differ in length"),
        ([{"context": TEXTS[0]}], [], "not clear which column is its ending"),
        ([{"messages": chat(TEXTS[0])}], [], "the ending is empty"),
        ([{"text": TEXTS[0]}], ["data.columns.ending=end"], "ending=end is none of the columns"),
        (TEXTS, ["data.ending=paragraph"], "only one paragraph"),
        (TEXTS, ["data.ending=0"], "sentence, paragraph or a number"),
        (TEXTS, ["data.encoding=rot13"], "no such encoding"),
        (TEXTS, ["data.test=s3://me:hush@b/s.csv"], "cannot hold credentials"),
        (TEXTS, ["mle.steps=3"], "no setting 'mle.steps'"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(data, overrides, message):
    with pytest.raises(StoryrayError, match=message):
        read(data, *overrides)


def test_a_title_is_a_sentence_in_a_cell_and_dropped_in_a_file_unless_set(tmp_path):
    text = f"{TITLES[0]}\n\n{PARAGRAPHS[0]}"
    file, with_title = write(tmp_path, {"s.txt": text}), [[TITLES[0], *STORIES[0]]]

    assert read([text]) == read(file, "data.story_per=file", "data.titles=keep") == with_title
    assert read([text.replace("\n\n", "\n")]) == with_title
    assert read([text], "data.titles=drop") == read(file, "data.story_per=file") == STORIES[:1]


@pytest.mark.parametrize(
    "opening",
    ["Help!", "Once upon a time,", "The oar was made by\nZoë and her aunt.", '"Row Faster!"'],
)
def test_a_first_line_of_the_story_is_no_title(tmp_path, opening):
    file = write(tmp_path, {"s.txt": f"{opening}\n\n{TEXTS[0]}"})

    assert read(file, "data.story_per=file") == [[opening.replace("\n", " "), *STORIES[0]]]


def test_a_sentence_runs_on_over_a_page():
    assert read(["Zoë dropped\n\nan oar.\n\nIt drifted off."]) == [STORIES[0][:2]]


@pytest.mark.parametrize("size", ["2", "paragraph"])
def test_an_ending_can_be_long_and_a_story_too_short_for_it_is_counted(caplog, size):
    stories = read(read_stories([*PARAGRAPHS, HALVES[0][0]]), f"data.ending={size}")

    assert stories == [[*s[:2], " ".join(s[2:])] for s in STORIES]
    assert f"Left out 1 of 4 stories that are too short for data.ending={size}" in caplog.text
    assert read([as_record(s) for s in read_stories(stories)]) == stories


def test_an_ending_that_is_given_is_kept_whole_and_out_of_the_context():
    rows = [{"prompt": first, "completion": second} for first, second in HALVES]

    assert [story[-1] for story in read(rows)] == [second for _, second in HALVES]
    assert [list(story.context) for story in read_stories(rows)] == [s[:2] for s in STORIES]
    assert [list(story.context) for story in read_stories(TEXTS)] == STORIES


def test_a_story_beyond_a_limit_is_left_out_and_counted(caplog):
    assert len(read([f"Go on. {'o' * 1001}.", *TEXTS * 10])) == 30
    assert "Left out 1 of 31" in caplog.text
    assert "a sentence has 1002 characters" in caplog.text


def test_a_folder_of_long_collections_needs_no_setting_and_no_run_in_it_is_read(tmp_path):
    run = {"runs/a/run.json": "{}", "runs/a/data/test.jsonl": STORIES}
    data = write(tmp_path, {"a.txt": "\n".join(TEXTS * 7), "b/b.txt": "\n".join(TEXTS * 7), **run})

    assert read(data) == STORIES * 14


def test_the_first_version_reads_as_it_did(tmp_path):
    """The expected stories are what the release of format 1 printed."""
    files = {
        "a.csv": table("context,conclusion", [["One.\n\nTwo\n\nThree. THE END", "Four."]]),
        "b.jsonl": [{"prompt": "Go.", "story": 'Bo ran. "Why?" Pip asks.', "split": "test"}],
        "c.json": json.dumps({"text": TEXTS}),
        "d.csv": table("story,ending", [["Bo ran.", "happy"]]),
        "test.txt": "Bo ran. </s>\n---\nHe fell.",
        **dict.fromkeys(["e.md", "f.xlsx", "g.txt.gz", "h/i.txt"], TEXTS[0]),
    }

    stories = list(read_whole_stories(write(tmp_path, files), rules=1))

    assert {story.split for story in stories} == {""}
    assert [list(story.sentences) for story in stories] == [
        ["One.", "Two Three.", "THE END"],
        ["Bo ran.", '"Why?"', "Pip asks."],
        TEXTS,
        ["Bo ran.", "happy"],
        ["Bo ran. </s>", "---", "He fell."],
    ]


def test_published_picture_books_give_only_their_stories(corpora):
    settings = data_settings(["data.story_per=file", "data.ending=paragraph"])
    stories = list(read_whole_stories(corpora / "storyweaver", settings))

    assert len(stories) > 360
    apparatus = re.compile(r"#|License:|Illustrat\w+:|Language:|(?i:^\W*the end\W*$)")
    assert [text for story in stories for text in story.sentences if apparatus.search(text)] == []
    assert stories[0].sentences[0] == "A fawn was racing in the forest."
