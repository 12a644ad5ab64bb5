"""However large a file is, no reader holds much more of it than the longest row that is allowed."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from storyray import StoryrayError, read_stories
from storyray.data import json_files
from storyray.data.delimited import read_delimited
from storyray.data.json_files import json_records
from storyray.data.rules import Reading
from storyray.data.scheherazade import read_gold_file
from storyray.data.story import MAX_ROW_CHARACTERS

TEXT = "Bo ran. He fell."
RECORD = json.dumps({"text": TEXT})


class Endless(io.RawIOBase):
    """A file that repeats `rest` for ever, and fails a reader that takes too much of it."""

    def __init__(self, start, rest):
        self._start, self._rest, self._place = start.encode(), rest.encode(), 0

    def readable(self):
        return True

    def seekable(self):
        return True

    def seek(self, place, whence=0):
        self._place = place + whence * self._place
        return self._place

    def readinto(self, buffer):
        assert self._place < 32 * MAX_ROW_CHARACTERS, "the file is being read whole"
        phase = max(0, self._place - len(self._start)) % len(self._rest)
        rest = self._rest[phase:] + self._rest * (1 + len(buffer) // len(self._rest))
        buffer[:] = (self._start[self._place :] + rest)[: len(buffer)]
        self._place += len(buffer)
        return len(buffer)


def endless(start, rest):
    return io.TextIOWrapper(io.BufferedReader(Endless(start, rest)))


READERS = {
    "jsonl": lambda file: json_records(file, "big", whole=False),
    "json": lambda file: json_records(file, "big", whole=True),
    "csv": lambda file: read_delimited(file, "big", Reading()),
    "gold": lambda file: read_gold_file(file, "big"),
}


@pytest.mark.parametrize(
    ("kind", "start", "rest", "place"),
    [
        ("jsonl", f'{RECORD}\n{{"text": "', "Go on. ", "line 2"),
        ("json", f'[{RECORD}, {{"text": "', "Go on. ", "row 2"),
        ("json", '["', "Go on. ", "row 1"),
        ("json", "[[", '"Go on, and on.", ', "row 1"),
        ("json", '{"stories": [', f"{RECORD}, ", "line 1"),
        ("csv", f"text\n{TEXT}\n", "Go on. ", "line 3"),
        ("csv", "id\ttext\n1\t", "Go on. ", "line 2"),
        ("csv", "id,text\n", f'"{"o" * 900}\n",', "line 2"),
        ("gold", "@ a\n1 ", "Go on. ", "line 2"),
        ("gold", "@ a\n", f"1 {'o' * 900}\n", "line 2"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_row_with_no_end_is_refused(kind, start, rest, place):
    with pytest.raises(StoryrayError, match=f"big, {place}: .* runs on beyond the limit"):
        list(READERS[kind](endless(start, rest)))


def test_an_array_of_any_length_is_read_a_record_at_a_time():
    records = json_records(endless("[", f"{RECORD}, "), "big", whole=True)

    assert next(records) == ("big, row 1", {"text": TEXT})


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_is_read_alike_wherever_its_pieces_are_cut(monkeypatch, indent):
    records = [{"id": 10**n, "text": "é], [" * (n % 3)} for n in range(12)]
    text = json.dumps(records, indent=indent)
    for ahead in range(80, 140):
        monkeypatch.setattr(json_files, "_AHEAD", ahead)

        assert [record for _, record in json_records(io.StringIO(text), "s", True)] == records
        for damaged in (text[:-1], text + "]"):
            last_line = damaged.count("\n") + 1
            with pytest.raises(StoryrayError, match=f"line {last_line}: not valid JSON"):
                list(json_records(io.StringIO(damaged), "s", True))


def test_a_huge_parquet_cell_is_refused_unless_its_column_is_not_read(tmp_path):
    cells, file = [TEXT] * 299 + ["o" * (MAX_ROW_CHARACTERS + 1)], tmp_path / "s.parquet"
    pq.write_table(pa.table({"image": cells, "text": [TEXT] * 300}), file)
    assert len(list(read_stories(file))) == 300

    pq.write_table(pa.table({"text": cells}), file)
    with pytest.raises(StoryrayError, match="row 300: the row runs on beyond the limit"):
        list(read_stories(file))
