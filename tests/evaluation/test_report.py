import json
import shutil

import pytest

from storyray import StoryrayError, evaluate, report
from storyray.endings.run import EndingRun
from tests.local import TINY_NARRATIVE, TRAINED, narrate_locally, train_locally

HOSTILE = "<script>document.title = 'ran'</script> & <img src=x> {{ 1 + 1 }}"


@pytest.fixture(scope="module")
def runs(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    run = EndingRun.open(shutil.copytree(trained.path, folder / "a <b> $x^$"))
    stories = run.held_out("test")
    stories[0][0] = HOSTILE
    lines = (json.dumps({"sentences": story}) + "\n" for story in stories)
    (run.path / "data" / "test.jsonl").write_text("".join(lines))
    wild = ("adversarial.learning_rate=0.3", "adversarial.keep=best")
    return run, train_locally(folder / "wild", *TRAINED, *wild, source=trained)


@pytest.fixture(scope="module")
def browser():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("chromedriver is not installed")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    # The last leaves the browser no name that it could look up, for the page or for itself.
    for flag in (
        "headless",
        "no-sandbox",
        "no-proxy-server",
        "host-resolver-rules=MAP * ~NOTFOUND",
    ):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def test_in_a_browser_the_page_has_every_part_and_stories_stay_text(runs, browser):
    run = runs[0]
    verdict = evaluate(run.path)["verdict"]

    browser.get(report(run.path).as_uri())

    def each(selector, value):
        return browser.execute_script(
            f"return [...document.querySelectorAll('{selector}')].map(e => {value})"
        )

    assert each("body > :first-child", "e.innerText") == [verdict]
    assert len(each("h3", "e.innerText")) == 5
    assert each("img", "e.naturalWidth > 0") == [True, True]
    assert HOSTILE in each("body", "e.innerText")[0]
    assert (each("script", "1"), browser.title) == ([], "storyray: a <b> $x^$")
    assert len(set(each(".token", "getComputedStyle(e).backgroundColor"))) > 1
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []
    browser.set_window_size(420, 800)
    assert each("html", "e.scrollWidth <= e.clientWidth") == [True]


def test_a_narrative_page_maps_events_and_traces_each_to_its_story(tmp_path, runs, browser):
    stories = [[f"{HOSTILE} {n % 3}", f"It was day {n}.", "The end."] for n in range(12)]
    lines = (json.dumps({"sentences": story, "topic": "_<i>$x^$"}) + "\n" for story in stories)
    (tmp_path / "own.jsonl").write_text("".join(lines))
    run = narrate_locally(tmp_path / "run", *TINY_NARRATIVE, data=tmp_path / "own.jsonl")

    browser.get(report(run.path, stories=20).as_uri())

    labelled = browser.execute_script(
        "return [...document.querySelectorAll('.story li')].map("
        "e => [e.firstChild.data.trim(), e.lastChild.textContent])"
    )
    assert labelled[0][0].startswith(HOSTILE)
    for event, label in labelled:
        topic, number = label.split()
        assert (topic, event in stories[int(number) - 1]) == ("_<i>$x^$", True)
    assert (
        browser.execute_script("return [...document.images].map(e => e.naturalWidth > 0)")
        == [True] * 2
    )
    assert (browser.find_elements("tag name", "script"), browser.get_log("browser")) == ([], [])
    assert "of these 2 set-ups" in report(run.path, runs[0].path).read_text("utf-8")


def test_several_set_ups_each_get_a_verdict_and_their_troubles(runs, tmp_path):
    page = report(*(run.path for run in runs), out=tmp_path / "both.html").read_text("utf-8")

    assert "of these 2 set-ups" in page
    assert "the MLE model was kept" in page
    assert "wild kept step 0 of 2. The generator" in page


def test_the_last_evaluation_is_shown_until_the_models_change(runs, tmp_path):
    run = EndingRun.open(shutil.copytree(runs[0].path, tmp_path / "run"))
    evaluate(run.path, stories=7, temperatures=[])

    assert "On 7 test stories. Lines" in report(run.path).read_text("utf-8")
    shutil.copy(run.models.generator_file("mle"), run.models.generator_file("adversarial"))
    assert "On 7 test stories. Lines" not in report(run.path).read_text("utf-8")


def test_a_file_that_is_not_a_report_is_left_alone(runs, tmp_path):
    (tmp_path / "notes.html").write_text("mine")
    with pytest.raises(StoryrayError, match="is not a report"):
        report(runs[0].path, out=tmp_path / "notes.html")
