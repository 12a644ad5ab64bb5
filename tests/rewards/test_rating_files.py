import json

import pytest

from storyray import StoryrayError
from storyray.rewards.rating_files import read_ratings
from storyray.rewards.ratings import RatedEnding

CONTEXT = "Žofia ran, and fell. It hurt."
ROW = {"context": CONTEXT, "ending": "She cried.", "rating": 2.5}
RATED = RatedEnding(**ROW)


def read(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8")
    return read_ratings(str(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", json.dumps(ROW)),
        (
            "a.jsonl",
            json.dumps(ROW | {"context": ["Žofia ran, and fell.", "It hurt."], "story": 7}),
        ),
        ("a.json", "\ufeff" + json.dumps([ROW | {"rating": "2.5"}], indent=2)),
        ("a.csv", f'\ufeffContext,Ending,Rating\r\n"{CONTEXT}",She cried.,2.5\r\n,,\r\n'),
        ("a.csv", f"My ratings\nrating;context;ending;\n2,5;{CONTEXT}; She  cried.;\n"),
        ("a.txt", f"context\tending\trating\n{CONTEXT}\tShe cried.\t2.5\n"),
    ],
)
def test_ratings_read_the_same_however_they_were_saved(tmp_path, name, text):
    assert read(tmp_path, name, text) == [RATED]


def test_zero_is_a_rating_and_a_row_without_one_is_counted(tmp_path, caplog):
    rows = [ROW | {"rating": 0, "model_labelled": True}] * 20 + [ROW | {"rating": None}]

    found = read(tmp_path, "a.json", json.dumps(rows))

    assert found == [RatedEnding(CONTEXT, "She cried.", 0, model_labelled=True)] * 20
    assert "Left out 1 of 21" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", json.dumps({"context": CONTEXT, "rating": 1}), "line 1: there is no ending"),
        ("a.jsonl", json.dumps(ROW | {"context": []}), "there is no context"),
        ("a.jsonl", json.dumps(ROW | {"rating": "good"}), "the rating is 'good'"),
        ("a.jsonl", json.dumps(ROW | {"rating": float("inf")}), "the rating is 'inf'"),
        ("a.jsonl", '"She cried."', "not a record"),
        ("a.csv", "context;ending;rating\nA b.;C d.;1,000", "the rating is '1,000'"),
        ("a.csv", "context,ending,rating\nA b.,C d.,2,5", "4 cells under 3 columns"),
        ("a.csv", "context,ending,rating,Rating\nA b.,C d.,2,3", "two columns named rating"),
        ("a.csv", "A b.,C d.,2", "no header"),
        ("a.jsonl", "", "holds no ratings"),
        ("a.pdf", "", "cannot read ratings from .pdf"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, text, message):
    with pytest.raises(StoryrayError, match=message):
        read(tmp_path, name, text)
