import re
from pathlib import Path

import pytest

from storyray.config.loading import as_declared, declared_fields
from storyray.config.reference import markdown_table
from storyray.systems.recipes import SYSTEMS, load_settings
from storyray.tuning.sweep import load_sweep

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("recipe", ["cpu", "narrative"])
def test_the_settings_page_matches_the_declarations(recipe):
    assert markdown_table(recipe, load_settings(recipe)) in (
        ROOT / "docs" / "settings.md"
    ).read_text("utf-8")


def test_the_sweeps_page_matches_the_declarations_and_its_example_loads(tmp_path):
    page = (ROOT / "docs" / "sweeps.md").read_text("utf-8")
    (tmp_path / "example.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])

    assert markdown_table("smoke", load_sweep("smoke").config) in page
    assert load_sweep(tmp_path / "example.yaml").trials == 16


def test_every_logged_metric_is_explained(tiny, tiny_narrative_run):
    page = (ROOT / "docs" / "metrics.md").read_text("utf-8")
    rows = tiny.metrics.rows() + tiny_narrative_run.metrics.rows()
    assert {name for row in rows for name in row if f"`{name}`" not in page} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_settings_and_links_that_a_page_names_exist(page):
    text, keys = (
        page.read_text("utf-8"),
        dict(pair for kind in SYSTEMS.values() for pair in declared_fields(kind)),
    )
    sections = "|".join({key.split(".")[0] for key in keys if "." in key})

    named = set(re.findall(rf"[` ]((?:{sections})(?:\.[a-z_]+)+)[`=]", text))
    assert set(map(as_declared, named - {"tokenizer.json"})) <= keys.keys()
    for target, anchor in re.findall(r"\]\(([\w/.]+)#?([\w-]*)\)", text):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / target).read_text("utf-8", "ignore"), re.MULTILINE
        )
        anchors = {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}
        assert anchor in {"", *anchors}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_paths_that_a_page_names_exist(page):
    text = page.read_text("utf-8")
    paths = re.findall(r"(?<![\w/.-])(?:storyray|tests|cluster|\.ci)/[\w/.-]*[\w/]", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []

    for name, path in re.findall(r"`([\w.]+)`,?\sin\s`([\w/]+\.py)`", text):
        defined = re.findall(r"(?:def|class) (\w+)", (ROOT / path).read_text("utf-8"))
        assert set(name.split(".")) <= set(defined), path
