import gzip
import io
import json

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from storyray.config.data import DataSettings
from storyray.data.preparation import load_stories
from storyray.data.reading import read_stories, read_whole_stories
from storyray.data.scheherazade import read_gold_file
from storyray.endings.evaluation.cloze import read_cloze
from storyray.errors import StoryrayError

STORIES = [
    ("Dr. Zoë lost her cat, Mimi.", 'She said, "Oh no. Not again!"', "It came back."),
    ("Bo ran; he fell.", "He got up."),
]
ROWS = [
    '"Dr. Zoë lost her cat, Mimi.","She said, ""Oh no. Not again!""",It came back.',
    "Bo ran; he fell.,He got up.,",
]
HEADER = "sentence1,sentence2,sentence3"
TEXTS = [" ".join(story) for story in STORIES]
CLOZE = (
    "InputStoryid,InputSentence1,InputSentence2,InputSentence3,InputSentence4,"
    "RandomFifthSentenceQuiz1,RandomFifthSentenceQuiz2"
)


def lines(*each):
    return "\n".join(each) + "\n"


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


def read(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_whole_stories(path))


SAVED = {
    "official.csv": lines(f"storyid,storytitle,{HEADER}", *(f"7,,{row}" for row in ROWS)),
    "excel [copy] (2).CSV": "\ufeff" + lines(HEADER, *ROWS).replace("\n", "\r\n"),
    "old mac.csv": lines(HEADER, *ROWS).replace("\n", "\r"),
    "titled.csv": lines(
        "Story,,", "", "Sentence 1, SENTENCE_2 ,sentence3", ROWS[0], ",,", "", ROWS[1]
    ),
    "joined.csv": lines(HEADER, ROWS[0], "\ufeff" + HEADER, ROWS[1]),
    "joined and respelt.csv": lines(
        HEADER + " ", ROWS[0], '\ufeff"Sentence1","Sentence2","Sentence3"', ROWS[1]
    ),
    "wrapped header.csv": lines(f'{HEADER},"Notes', '(optional)"', *(f"{row},x" for row in ROWS)),
    "harmless columns.csv": lines(
        f"{HEADER},sentiment,label", *(f"{row},very sad,0" for row in ROWS)
    ),
    "commas.txt": lines("id,text", *(f"1,{quoted(text)}" for text in TEXTS)),
    "texts.json": json.dumps(TEXTS),
    "lines.json": lines(*map(json.dumps, STORIES)),
    "joined.jsonl": lines(*("\ufeff" + json.dumps({"text": text}) for text in TEXTS)),
    "semicolons.csv": lines(
        "sentence3;note;sentence1;sentence2",
        f"It came back.;x;{STORIES[0][0]};{quoted(STORIES[0][1])}",
        ';;"Bo ran; he fell.";He got up.',
    ),
    "tabs.tsv": lines(
        HEADER.replace(",", "\t"), "\t".join(STORIES[0]), "\t".join(STORIES[1]) + "\t"
    ),
    "excel tabs.txt": lines("id\ttext", *(f"1\t{quoted(text)}" for text in TEXTS)),
    "one column.csv": lines("text", TEXTS[0], quoted(TEXTS[1])),
    "decomposed.csv": lines(HEADER, *ROWS).replace("ë", "e\u0308").replace("got up", "got\xa0 up"),
    "titled like a header.csv": lines(
        ",title,text", f"0,Text,{quoted(TEXTS[0])}", f"1,Story,{TEXTS[1]}"
    ),
    "ending apart.jsonl": lines(
        *(json.dumps({"context": " ".join(s[:-1]), "Ending": s[-1]}) for s in STORIES)
    ),
    "ending twice.jsonl": lines(
        *(json.dumps({"story": " ".join(s), "ending": s[-1]}) for s in STORIES)
    ),
    "text.jsonl": lines(*(json.dumps({"storyid": 1, "text": text}) for text in TEXTS), ""),
    "lists.jsonl": lines(*(json.dumps({"sentences": story}) for story in STORIES)),
    "bare.jsonl": lines(*map(json.dumps, STORIES)),
    "array.json": json.dumps([{"Story": text} for text in TEXTS], indent=2),
    "a story a line.txt": lines(TEXTS[0], "", TEXTS[1]),
    "a sentence a line.txt": lines(*STORIES[0], " ", "", *STORIES[1]),
    "wrapped.txt": lines(
        "Dr. Zoë lost her",
        "cat, Mimi. She said,",
        '"Oh no. Not again!" It',
        "came back.",
        "",
        "Bo ran; he fell. He",
        "got up.",
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_stories(tmp_path, name):
    assert [story.sentences for story in read(tmp_path, name, SAVED[name])] == STORIES


def test_parquet_folders_and_uris_give_the_same_stories(tmp_path, caplog):
    far = pa.array([2**60], pa.timestamp("ms"))
    pq.write_table(pa.table({"text": TEXTS[:1], "at": far}), tmp_path / "A.parquet")
    (tmp_path / "License plate.txt").write_text(TEXTS[1])
    (tmp_path / "README.txt").write_text("These are stories. Enjoy them.")
    (tmp_path / "c.docx").touch()

    for data in (tmp_path, tmp_path.as_uri()):
        assert [story.sentences for story in read_stories(data)] == STORIES
    assert "passed over 1 files of other kinds, such as 'c.docx'" in caplog.text


def test_cells_that_look_like_numbers_or_gaps_stay_text(tmp_path):
    assert read(tmp_path, "s.csv", lines(HEADER, "007,NA,null"))[0].sentences == (
        "007",
        "NA",
        "null",
    )


def test_a_quote_in_a_scripts_tsv_is_text(tmp_path):
    (story,) = read(tmp_path, "s.tsv", lines("sentence1\tsentence2", '"Run," he said.\tShe ran.'))
    assert story.sentences == ('"Run," he said.', "She ran.")


def test_lines_with_no_last_full_stop_stay_separate_stories(tmp_path):
    stories = read(
        tmp_path, "s.txt", lines("Bo ran. He fell", "Al sang. We left", "It rained. We hid.")
    )
    assert [story.sentences[-1] for story in stories] == ["He fell", "We left", "We hid."]


def test_a_lone_wrapped_paragraph_is_one_story(tmp_path):
    (story,) = read(tmp_path, "s.txt", lines("Bo ran. He fell on the", "way. He got", "up."))
    assert story.sentences == ("Bo ran.", "He fell on the way.", "He got up.")


def test_an_ending_may_repeat_the_last_sentence_of_its_context(tmp_path):
    (story,) = read(tmp_path, "s.csv", lines("context,ending", "Bo knocked. No reply.,No reply."))
    assert story.sentences == ("Bo knocked.", "No reply.", "No reply.")


def test_terminal_escapes_do_not_survive_reading(tmp_path):
    (story,) = read(tmp_path, "s.csv", lines("sentence1,sentence2", "A\x1b[2Jb.,\x1b[32mC\x07."))
    assert story.sentences == ("A [2Jb.", "C .")


HUB_CLOZE = {f"input_sentence_{n}": f"{text}." for n, text in enumerate("ABCD", start=1)} | {
    "sentence_quiz1": "E.",
    "sentence_quiz2": "F.",
    "answer_right_ending": 2,
}


@pytest.mark.parametrize(
    ("name", "content", "answer"),
    [
        ("cloze val - 2016.csv", f"{CLOZE},AnswerRightEnding\r\nid,A.,B.,C.,D.,E.,F.,2\r\n", 2),
        ("unanswered.csv", lines(CLOZE, "id,A.,B.,C.,D.,E.,F."), None),
        ("hub.jsonl", json.dumps(HUB_CLOZE), 2),
        ("labelled.csv", lines(f"{CLOZE},Label", "id,A.,B.,C.,D.,E.,F.,1"), 1),
        (
            "shown.jsonl",
            '{"sentences": ["A.", "B.", "C.", "D."], "candidates": ["E.", "F."], "answer": 2}',
            2,
        ),
    ],
)
def test_cloze_items_keep_their_context_apart_from_their_candidates(
    tmp_path, name, content, answer
):
    (item,) = read(tmp_path, name, content)
    assert (item.sentences, item.candidates, item.answer) == (
        ("A.", "B.", "C.", "D."),
        ("E.", "F."),
        answer,
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.csv", lines(HEADER, "A.,B.,C.", "A.,,C."), "line 3: sentence2 is empty"),
        ("s.csv", lines(HEADER, "A.,B, b.,C."), "line 2: 4 cells under 3 columns"),
        ("s.csv", lines("text,note", "He fell. Hurt, he left.,"), "line 2: 3 cells under 2"),
        ("s.csv", lines("id,sentences", "1,['A a.' 'B b.']"), "line 2: a list was saved as text"),
        ("s.csv", lines(HEADER, "A.,B."), "line 2: 2 cells under 3 columns"),
        (
            "s.csv",
            lines(HEADER, "A.,B.,C.", 'A.,"B.,C.', "A.,B.,C."),
            "line 3: a quote is unclosed",
        ),
        ("s.csv", lines(HEADER, "A.,,"), "line 2: only one sentence"),
        ("s.csv", lines(f"id,{HEADER}", "1,,,"), "line 2: the story is empty"),
        ("s.csv", lines("A.,B.", "C.,D."), "line 1: no header found in 'A.,B.'"),
        ("s.csv", lines("sentence1,sentence3", "A.,B."), "line 1: a column is missing or doubled"),
        (
            "s.csv",
            lines(HEADER, *["A.,B.,C."] * 40, "Zoë.,B.,C.").encode("latin-1"),
            "line 42: this is not UTF-8",
        ),
        ("s.csv", lines(HEADER, "A.,B.,C.").encode("utf-16"), "line 1: this is not UTF-8"),
        ("s.csv", lines("text,target", "A b. C.,C d."), "line 2: the column 'target' holds a"),
        ("s.csv", lines(f"{HEADER},sentense4", "A.,B.,C.,D d."), "line 2: the column 'sentense4'"),
        ("s.csv", lines("story,text", "1,A b. C d."), "line 1: 'story' and 'text' could each be"),
        (
            "s.csv",
            lines("sentence1,sentence2", "A.,B.", "sentence2,sentence1"),
            "line 3: the header comes again, with its columns in another order",
        ),
        ("s.txt", "Bo ran. He fell.\nHe got up. He cried.\n\n" * 3, "a line or a group"),
        ("s.jsonl", json.dumps({"stories": TEXTS}, indent=1), "a record runs over several lines"),
        ("s.jsonl", '{"context": "A b.", "endings": ["C.", "D."], "label": 0}', "0 and 1"),
        ("s.csv", lines(HEADER), "holds no stories"),
        ("s.csv", "", "holds no stories"),
        (
            "s.csv",
            lines(f"{CLOZE},AnswerRightEnding", "id,A.,B.,C.,D.,E.,F.,0"),
            "line 2: .* 0 and 1",
        ),
        ("s.jsonl", lines('{"text": "A b. C d."}', '{"text": '), "line 2: not valid JSON"),
        ("s.jsonl", lines('{"body": "A b. C d."}'), "line 1: no story among the columns 'body'"),
        ("s.jsonl", lines('{"sentences": ["A.", {}]}'), "line 1: sentence 2 holds a dict"),
        ("s.parquet", "not a table", "not a readable Parquet file"),
        ("s.xlsx", "", "not an Excel workbook"),
        ("s.docx", "", "cannot read .docx files"),
        ("s.csv.gz", gzip.compress(b"text")[:-9], "cannot be read"),
        ("s.csv.zst", "text", "cannot be read"),
        ("s.zip", "text", "cannot be read"),
        ("s.txt", "Go on. " + "o" * 1001, "line 1: a sentence has 1001 characters"),
        ("s.txt", "Go on.\n" * 5001, "line 1: the story has 5001 sentences"),
        ("s.txt", "Go on. " * 10**6, "line 1: the story runs on beyond the limit"),
        ("s.txt", "Go on.\n" * 10**6, "line 1: the story runs on beyond the limit"),
        ("s.story", "1 Go on.\n" * 10**6, "line 1: the story runs on beyond the limit"),
        ("s.txt", "Go on. " + "Mr. " * 90_000, "line 1: a sentence has 359999 characters"),
        ("s.txt", "Go on. O" + "." * 300_000, "line 1: a sentence has 300001 characters"),
        ("s.jsonl", '{"text": ' + "[" * 10**5, "line 1: nested too deeply"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_input_names_the_file_the_row_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(StoryrayError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


def test_a_column_with_a_huge_number_is_refused_at_once(tmp_path):
    with pytest.raises(StoryrayError, match="a column is missing or doubled"):
        read(tmp_path, "s.csv", "sentence1,sentence_20240101120000\nIt began.,It ended.\n")


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name in ("data/storis", "dat/stories.csv"):
        with pytest.raises(StoryrayError, match="no such file or folder"):
            list(read_stories(name))


def test_a_drivers_own_error_is_shown_without_the_uris_secret(monkeypatch):
    def refuse(filesystem, path, *others, **options):
        raise LookupError(f"403 for {path}")

    monkeypatch.setattr(type(fsspec.filesystem("memory")), "open", refuse)
    with pytest.raises(StoryrayError, match=r"^memory://b/s.csv: cannot be read \(LookupError\).$"):
        list(read_stories("memory://b/s.csv?signature=hush"))


def test_a_rare_story_with_no_ending_is_left_out_and_counted(tmp_path, caplog):
    stories = read(tmp_path, "s.txt", lines(*[TEXTS[1]] * 300, "no full stops at all"))

    assert len(stories) == 300
    assert "Left out 1 of 301" in caplog.text
    assert "line 301" in caplog.text


ROW, RECORD = "A b.,C d.,E f.", '{"id": 1, "text": "A b. C d."}'


@pytest.mark.parametrize(
    ("name", "header", "whole", "incomplete", "problem"),
    [
        ("s.csv", HEADER, ROW, "A b.,,E f.", "sentence2 is empty"),
        ("s.csv", HEADER, ROW, " ,C d.,E f.", "sentence1 is empty"),
        ("s.csv", "id,context,ending", ROW, "1,C d.,", "the ending is empty"),
        ("s.csv", "id,text", "1,A b. C d.", "1,", "the story is empty"),
        ("s.csv", "context,ending1,ending2,label", f"{ROW},1", "A b.,,C.,1", "a candidate ending"),
        ("s.jsonl", "", RECORD, '{"id": 1, "text": NaN}', "the story is empty"),
        ("s.jsonl", "", RECORD, '{"sentences": ["A b.", null, "C d."]}', "sentence 2 is empty"),
        ("s.jsonl", "", RECORD, '{"id": 1}', "no story among the columns"),
        ("s.story", "", "1 A b.\n2 C d.\n###", "1 A b.\n2\n###", "the line has an id and no"),
    ],
)
def test_a_few_rows_with_an_empty_cell_are_left_out_and_many_are_refused(
    tmp_path, caplog, name, header, whole, incomplete, problem
):
    assert len(read(tmp_path, name, lines(header, incomplete, *[whole] * 99))) == 99
    assert "Left out 1 of 100 rows" in caplog.text
    assert problem in caplog.text

    with pytest.raises(StoryrayError, match=f"{problem}.* 10 among the first 100"):
        read(tmp_path, name, lines(header, *[whole] * 90, *[incomplete] * 10))


def test_a_cloze_item_is_left_out_only_where_no_choice_would_move_to_another_row(tmp_path, caplog):
    file = tmp_path / "s.csv"
    file.write_text(lines("context,ending1,ending2,label", *[f"{ROW},1"] * 99, f"{ROW},"))
    assert len(read_cloze(file)) == 99
    assert "Left out 1 of 100 items that have no answer" in caplog.text

    file.write_text(lines("context,ending1,ending2", *[ROW] * 99, "A b.,,E f."))
    with pytest.raises(StoryrayError, match="line 101: a candidate ending is empty"):
        read_cloze(file)


def test_a_gold_line_with_no_sentence_is_left_out_and_counted(caplog):
    clusters = read_gold_file(io.StringIO(lines("@ a", "1 A b.", "2", "3 C d.")), "s.gold")

    assert list(clusters) == [("A b.", "C d.")]
    assert "left out 1 lines" in caplog.text


def test_records_that_hold_nothing_are_counted(tmp_path, caplog):
    records = map(json.dumps, [{"text": TEXTS[1]}, {"text": None}, {}])

    assert len(read(tmp_path, "s.jsonl", lines(*records))) == 1
    assert "Left out 2 records that hold nothing" in caplog.text


@pytest.mark.parametrize(("most", "capped"), [(4, True), (5, False)])
def test_what_is_left_out_is_counted_under_a_cap_too(tmp_path, caplog, most, capped):
    texts = [f"Bo ran {miles} miles. He fell." for miles in range(5)]
    records = [None, *(["no full stop"] if capped else []), *texts]
    (tmp_path / "s.jsonl").write_text(lines(*(json.dumps({"text": text}) for text in records)))

    with load_stories(tmp_path / "s.jsonl", DataSettings(max_stories=most)) as stories:
        assert (len(stories), stories.capped) == (most, capped)

    assert "Left out 1 records" in caplog.text
    assert ("stories that are too short" in caplog.text) == capped


def test_the_real_corpora_are_read_whole(corpora):
    stories = list(read_whole_stories(corpora / "rocstories" / "train.csv"))
    items = list(read_whole_stories(corpora / "story_cloze" / "val_2016.csv"))

    assert (len(stories), {len(story.sentences) for story in stories}) == (78_212, {5})
    assert (len(items), {item.answer for item in items}) == (1871, {1, 2})
