"""The ratings here are made by rule, to test the arithmetic. No person gave them."""

from collections import Counter

import pytest
from scipy import stats

from storyray import StoryrayError, create_study, score_study
from storyray.api.study import load_key
from storyray.narrative.evaluation.study import SOURCES, narrative_tables
from tests.endings.test_study import read, save_csv, save_workbook


@pytest.fixture
def study(narrative_run, tmp_path):
    return create_study(narrative_run.path, tmp_path).parent


def fill(study, save=save_csv, **spoiled):
    items = load_key(study).narrations
    for file in (study / "sheets").glob("*.csv"):
        header, *rows = read(file)
        for row in rows:
            item = items[row[0]]
            rank = SOURCES.index(item.source)
            answers = {"edits": rank + item.story % 2, "interest": rank + 1, "topic": "Tea."}
            if item.source == "random":
                answers["topic"] = f"word{item.rater}"
            row[2:] = map(str, (answers | spoiled).values())
        save(file, [header, *rows])


def test_the_design_is_the_papers_and_no_sheet_gives_a_source_away(study):
    items = load_key(study).narrations.values()

    assert list(Counter((item.source, item.story) for item in items).values()) == [4] * 40
    assert list(Counter((item.rater, item.source) for item in items).values()) == [2] * 80
    for file in (study / "sheets").glob("*.csv"):
        header, *rows = read(file)
        assert (header, len(rows)) == (["item", "story", "edits", "interest", "topic"], 8)
        assert all(row[1].startswith("1. ") for row in rows)
        assert not any(source in file.read_text("utf-8") for source in SOURCES)


@pytest.mark.parametrize(
    "save", [save_csv, save_workbook, lambda file, rows: save_csv(file, rows, delimiter=";")]
)
def test_scores_go_to_the_right_source(study, save):
    fill(study, save)
    metrics = score_study(study)

    for rank, source in enumerate(SOURCES):
        scores = metrics["sources"][source]
        assert (scores["edits"]["mean"], scores["interest"]["mean"]) == (rank + 0.5, rank + 1)
        assert scores["topic"]["agreement"] == (source != "random")
    assert metrics["sources"]["agent"]["topic"]["words"] == {"tea": 40}
    welch = stats.ttest_ind([3, 4] * 5, [2, 3] * 5, equal_var=False)
    assert metrics["agent_less"]["skipgram"]["edits"]["p"] == pytest.approx(welch.pvalue)
    assert narrative_tables(metrics)[0][-1][:2] == ["agent", "3.50 [3.12, 3.88]"]


@pytest.mark.parametrize(
    ("spoiled", "message"),
    [({"interest": 6}, "interest is '6', not .* 1 to 5"), ({"edits": "a few"}, "edits is 'a few'")],
)
def test_an_unclear_answer_is_refused_with_its_row(study, spoiled, message):
    fill(study, **spoiled)
    with pytest.raises(StoryrayError, match=rf"csv, line 2: .*{message}"):
        score_study(study)
