"""The ratings here are made by rule, to test the arithmetic. No person gave them."""

import csv
import io
import shutil
import unicodedata
import zipfile
from collections import Counter
from pathlib import Path

import openpyxl
import pytest
from scipy import stats

from storyray import StoryrayError, create_study, generate, score_study
from storyray.api.study import load_key, rated_endings
from storyray.cli.main import app
from storyray.endings.evaluation.study_scores import fleiss_kappa, tables
from storyray.endings.evaluation.study_sheets import write_study
from storyray.rewards.ratings import RatedEnding

CONTEXTS = [f'Zoë began story {n}; she said, "go".' for n in range(8)]
ENDINGS = {
    "mle": [["The same."]] * 2 + [[f"Poor {n}."] for n in range(6)],
    "adversarial": [["The same."]] * 2 + [[f"Fine {n}."] for n in range(6)],
}
FORMAT_1 = Path(__file__).parents[1] / "studies" / "format-1"
SCORES = {"The": "1", "Poo": "0", "Fin": "3"}


def read(file):
    return list(csv.reader(io.StringIO(file.read_text("utf-8-sig"))))


def save_csv(file, rows, encoding="utf-8", **dialect):
    with file.open("w", encoding=encoding, newline="") as text:
        csv.writer(text, **dialect).writerows(rows)


def save_workbook(file, rows):
    book = openpyxl.Workbook()
    for row in [["My ratings"], *rows]:
        book.active.append([int(cell) if cell.isdigit() else cell or None for cell in row])
    book.save(file.with_name(f"from {file.stem}.xlsx"))  # and the blank CSV stays beside it


def fill(folder, save=save_csv):
    for file in sorted((folder / "sheets").glob("*.csv")):
        header, *rows = read(file)
        for row in rows:
            choice = {"The": "both bad", "Poo": "B", "Fin": "A"}
            row[-1] = (SCORES if header[-1] == "score" else choice)[row[2][:3]]
        save(file, [header, *rows])


@pytest.fixture
def study(tmp_path):
    write_study(tmp_path, CONTEXTS, ENDINGS, raters=3, seed=0)
    return tmp_path


def by_story_and_rater(stories):
    return {(s, r): rating for s, row in enumerate(stories) for r, rating in enumerate(row)}


def test_agreement_is_fleiss_kappa_on_the_stories_that_everyone_rated():
    ratings = by_story_and_rater([[0, 0], [1, 1], [0, 1], [0, 1], [0]])
    assert fleiss_kappa(ratings) == 0  # half agree, as chance would have it; Cohen's kappa is 0.2


@pytest.mark.parametrize("stories", [[], [[0], [1]], [[0, 0, 0], [0, 0, 0], [1]]])
def test_kappa_has_no_value_without_two_raters_and_two_classes(stories):
    assert fleiss_kappa(by_story_and_rater(stories)) is None


def test_sheets_give_no_model_away(study):
    sheets = {file.name: read(file) for file in (study / "sheets").glob("*.csv")}
    everything = " ".join(file.read_text("utf-8") for file in (study / "sheets").iterdir()).lower()

    assert "mle" not in everything
    assert "adversarial" not in everything
    assert len({tuple(row[2] for row in rows) for rows in sheets.values()}) == 6  # six orders
    firsts = [row[2][:4] for name, rows in sheets.items() if "pairs" in name for row in rows]
    assert 6 <= firsts.count("Fine") <= 12
    assert len(sheets["rater-1-scale.csv"]) == 1 + 2 + 2 * 6  # a shared ending is rated once


def test_a_story_that_looks_like_a_formula_stays_text(tmp_path):
    endings = {"mle": [["+1+1"]], "adversarial": [["@SUM(A1)"]]}
    write_study(tmp_path, ["=1+1"], endings, raters=1, seed=0)

    _, row = read(tmp_path / "sheets" / "rater-1-pairs.csv")

    assert sorted(row[1:4]) == ["'+1+1", "'=1+1", "'@SUM(A1)"]


@pytest.mark.parametrize(
    "save",
    [
        save_csv,
        save_workbook,
        lambda file, rows: save_csv(file, rows, "cp1252", delimiter=";"),
        lambda file, rows: save_csv(file, [["Rated in May"], [], *rows, [""] * 4], delimiter="\t"),
        lambda file, rows: save_csv(file, [[f" {c.upper()} " for c in row[::-1]] for row in rows]),
        lambda file, rows: save_csv(file, [rows[0], *sorted(rows[1:], key=lambda row: row[2])]),
        lambda file, rows: save_csv(
            file, [[f"{c},0" if c.isdigit() else c for c in row] + ["a note"] for row in rows]
        ),
    ],
    ids=["plain", "xlsx", "semicolons", "title", "case and order", "sorted", "decimals and notes"],
)
def test_sheets_as_spreadsheets_save_them_give_the_papers_tables(study, save):
    fill(study, save)

    metrics = score_study(study)

    scale, pairs = metrics["scale"], metrics["pairs"]
    assert list(scale["mle"]["shares"].values()) == [0.75, 0.25, 0, 0]
    assert (scale["mle"]["mean"], scale["adversarial"]["mean"]) == (0.25, 2.5)
    assert (scale["mle"]["kappa"], scale["gain"]["difference"]) == (1, 2.25)
    assert pairs["shares"] == {"both good": 0, "both bad": 0.25, "mle": 0, "adversarial": 0.75}
    assert (metrics["blank"], pairs["raters"], pairs["stories"]) == (0, 3, 8)
    second, third, _ = tables(metrics)
    assert second[5] == ["Mean score", "0.25", "2.50", "1.47", "1.78"]
    assert third[4] == ["Adversarial is better", "75.0%", "49.0%"]


def test_blank_rows_are_counted_and_never_favour_a_model(study, caplog):
    def skip_a_poor_ending(file, rows):
        if file.name == "rater-1-scale.csv":
            next(row for row in rows if row[2] == "Poor 0.")[-1] = ""
        save_csv(file, rows)

    fill(study, skip_a_poor_ending)

    metrics = score_study(study)

    assert (metrics["blank"], metrics["unpaired"]) == (1, 1)
    assert metrics["scale"]["adversarial"]["mean"] == pytest.approx((17 * 3 + 6) / 23)
    assert "1 rows have no answer" in caplog.text


@pytest.mark.parametrize(
    ("sheet", "column", "value", "message"),
    [
        (
            "scale",
            -1,
            "2.5",
            r"rater-2-scale\.csv, line 2: the score is '2\.5', not .* from 0 to 3",
        ),
        ("pairs", -1, "both", "the choice is 'both', not A, B, both good or both bad"),
        ("scale", 0, "K0000-R1-S001", "no item 'K0000-R1-S001'"),
        ("scale", 0, "", "no item ''"),
    ],
)
def test_an_answer_that_is_unclear_is_refused_with_its_place(study, sheet, column, value, message):
    fill(study)
    rows = read(file := study / "sheets" / f"rater-2-{sheet}.csv")
    rows[1][column] = value
    save_csv(file, rows)

    with pytest.raises(StoryrayError, match=message):
        score_study(study)


def test_a_stray_cell_in_a_workbooks_far_corner_changes_no_answer(study):
    fill(study, save_workbook)
    expected, file = score_study(study), next(study.rglob("*.xlsx"))
    book = openpyxl.load_workbook(file)
    book.active["XFD100000"] = "oops"
    book.save(file)

    assert score_study(study) == expected


def test_a_huge_sheet_is_refused(study):
    (study / "huge.csv").write_text("item,score\n" + "1," * 2_000_001)
    with zipfile.ZipFile(study / "huge.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book:
        book.writestr("xl/sharedStrings.xml", bytes(64_000_001))

    for name, message in (("huge.csv", "line 2: the row runs on"), ("huge.xlsx", "limit of 64 MB")):
        with pytest.raises(StoryrayError, match=message):
            score_study(study, [study / name])


def test_two_versions_of_a_sheet_that_disagree_are_refused(study):
    fill(study)
    rows = read(study / "sheets" / "rater-1-scale.csv")
    rows[1][-1] = "2"
    save_csv(study / "sheets" / "copy.csv", rows)

    with pytest.raises(StoryrayError, match=r"is answered '[013]', and '2' in .*copy\.csv, line 2"):
        score_study(study)


def test_a_study_of_a_run_is_never_written_over(trained, tmp_path):
    sheets = create_study(trained.path, tmp_path, stories=5, raters=2)

    stories = {row[1] for row in read(sheets / "rater-2-pairs.csv")[1:]}
    assert len(stories) == 5
    assert stories <= {" ".join(story[:-1]) for story in trained.held_out("test")}
    with pytest.raises(StoryrayError, match="has an answer yet"):
        score_study(tmp_path)
    with pytest.raises(StoryrayError, match="may hold ratings"):
        create_study(trained.path, tmp_path)


def test_the_papers_study_has_the_sheets_of_format_1(tmp_path):
    contexts = ["=Zoë began.", "Tom ran.", "'Go,' said Ann."]
    endings = {
        "mle": [["Poor 0."], ["The same."], ["Poor 2."]],
        "adversarial": [["Fine ½."], ["The same."], ["Fine 2."]],
    }
    write_study(tmp_path, contexts, endings, raters=2, seed=0)

    old = FORMAT_1 / "endings" / "sheets"
    assert {file.name: file.read_bytes() for file in (tmp_path / "sheets").iterdir()} == {
        file.name: file.read_bytes() for file in old.iterdir()
    }


def save_decomposed(file, rows):
    save_csv(file, [[unicodedata.normalize("NFD", cell) for cell in row] for row in rows])


@pytest.mark.parametrize("save", [save_csv, save_workbook, save_decomposed])
def test_a_study_of_format_1_is_scored_and_its_texts_come_from_the_sheets(tmp_path, save):
    study = shutil.copytree(FORMAT_1 / "endings", tmp_path / "study")
    fill(study, save)

    assert score_study(study)["scale"]["gain"]["difference"] == 2
    assert Counter(rated_endings(study)) == {
        RatedEnding("=Zoë began.", "Poor 0.", 0): 2,
        RatedEnding("=Zoë began.", "Fine ½.", 3): 2,
        RatedEnding("Tom ran.", "The same.", 1): 2,
        RatedEnding("'Go,' said Ann.", "Poor 2.", 0): 2,
        RatedEnding("'Go,' said Ann.", "Fine 2.", 3): 2,
    }


def test_texts_that_saving_spoiled_come_from_the_key_or_are_refused(study, tmp_path_factory):
    old = shutil.copytree(FORMAT_1 / "endings", tmp_path_factory.mktemp("old") / "study")
    for folder in (study, old):
        fill(folder, lambda file, rows: save_csv(file, rows, "cp1252"))

    assert {rated.context for rated in rated_endings(study)} == set(CONTEXTS)
    with pytest.raises(StoryrayError, match=r"has the text of item .* CSV UTF-8"):
        rated_endings(old)


def test_a_sources_mean_counts_each_sample_and_its_lead_is_paired(tmp_path, capsys):
    endings = {
        "a:mle": [["Poor.", "Poor.", "The end."], ["Poor 1.", "Poor 2.", "Poor 3."]],
        "b:mle": [["The end."] * 3, ["Fine.", "Fine.", "Poor 1."]],
        "c:mle": [["Fine."] * 3, ["Fine."] * 3],
    }
    write_study(tmp_path, CONTEXTS[:2], endings, raters=2, seed=0)
    fill(tmp_path)

    metrics = score_study(tmp_path, against="b:mle")
    app(["study", "score", str(tmp_path)], standalone_mode=False)

    assert (metrics["answered"], metrics["blank"], "pairs" in metrics) == (2 * (3 + 4), 0, False)
    means = {name: scores["mean"] for name, scores in metrics["scale"].items()}
    assert means == pytest.approx({"a:mle": 1 / 6, "b:mle": 1.5, "c:mle": 3})
    assert list(metrics["scale"]["b:mle"]["shares"].values()) == [1 / 6, 3 / 6, 0, 2 / 6]
    leads = {name: lead["difference"] for name, lead in metrics["leads"].items()}
    assert leads == pytest.approx({"a:mle": -4 / 3, "c:mle": 1.5})
    assert metrics["leads"]["c:mle"]["p"] == pytest.approx(stats.ttest_rel([3, 3], [1, 2]).pvalue)
    assert ["c:mle", "+2.83"] in [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    with pytest.raises(StoryrayError, match=r"no source 'mle'\. Choose a:mle or b:mle or c:mle"):
        score_study(tmp_path, against="mle")


def test_any_two_sources_are_also_compared_in_pairs(tmp_path):
    write_study(tmp_path, CONTEXTS, dict(zip("xy", ENDINGS.values(), strict=True)), 1, seed=0)
    fill(tmp_path)

    *_, shares, wins = tables(score_study(tmp_path))

    assert dict(zip(*shares, strict=True))["y is better"] == "75.0%"
    assert (wins[0][0], wins[1][1]) == ("y - x", "+75.0")


def test_several_runs_are_sampled_as_generate_samples_them(tiny, tmp_path):
    runs = [str(tiny.path), str(shutil.copytree(tiny.path, tmp_path / "twin"))]
    options = ["--stage", "mle", "--samples", "3", "--temperature", "0.7", "--seed", "5"]
    options += ["--stories", "2", "--raters", "1", "--out", str(tmp_path / "study")]

    app(["study", "create", *runs, *options], standalone_mode=False)

    key, sheets = load_key(tmp_path / "study"), tmp_path / "study" / "sheets"
    assert key.sources == tuple(f"{run}:mle" for run in runs)
    assert all(set(item.sources) == set(key.sources) for item in key.scale.values())
    assert {file.name for file in sheets.iterdir()} == {"instructions.txt", "rater-1-scale.csv"}
    shown = {(texts["story"], texts["ending"]) for texts in key.texts.values()}
    contexts = [s[:-1] for s in tiny.held_out("test") if " ".join(s[:-1]) in dict(shown)]
    written = generate(tiny.path, contexts, stage="mle", count=3, temperature=0.7, seed=5)
    assert shown == {(" ".join(c.context), e.text) for c in written for e in c.endings}


def test_runs_are_compared_only_on_stories_that_all_held_out(tiny, tmp_path):
    twin = shutil.copytree(tiny.path, tmp_path / "twin")
    (twin / "data" / "test.jsonl").write_text('{"sentences": ["Another.", "Story."]}\n')

    with pytest.raises(StoryrayError, match="share no test story"):
        create_study([tiny.path, twin], tmp_path / "study")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": "final"}, "no stage 'final'"),
        ({"stages": ["mle", "untuned"]}, "no untuned model"),
        ({"samples": 0}, "must be from 1"),
        ({"temperature": 0}, "temperature must be"),
        ({"samples": 256, "raters": 100, "data": "sample"}, "the limit is 1,000,000"),
    ],
)
def test_a_study_that_cannot_be_made_is_refused(tiny, tmp_path, options, message):
    with pytest.raises(StoryrayError, match=message):
        create_study(tiny.path, tmp_path, **options)
