import io
import math
import re

import pytest
from rich.console import Console

from storyray.cli import progress
from storyray.endings.evaluation.tables import MEASURES
from storyray.evaluation.tables import phases
from storyray.training.progress import Progress, format_sample


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_what_matters_and_story_text_stays_text(monkeypatch, terminal):
    screen = io.StringIO()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(
        progress, "console", Console(file=screen, force_terminal=terminal, width=200, markup=False)
    )
    metrics = {
        "seconds/step": 2.0,
        "reward": 0.25,
        "discriminator_loss": 0.5,
        "discriminator_accuracy": 0.75,
    }

    with progress.show_progress() as show:
        show(Progress("adversarial", 10, 100, metrics, "Hi. -> [/red] :cat:"))

    for part in (
        "adversarial 10/100, 0:03:00 left",
        "reward 0.250",
        "loss 0.500",
        "accuracy 0.750",
        "[/red] :cat:",
    ):
        assert part in screen.getvalue()
    assert ("\x1b" in screen.getvalue()) == terminal


@pytest.mark.parametrize(("terminal", "step"), [(True, 10), (True, 100), (False, 10)])
def test_a_narrow_screen_shows_the_whole_ending_and_short_figures(monkeypatch, terminal, step):
    screen = io.StringIO()
    monkeypatch.setenv("TERM", "xterm")
    console = Console(file=screen, force_terminal=terminal, width=40, height=24, soft_wrap=True)
    monkeypatch.setattr(progress, "console", console)
    ending = [f"word{number}." for number in range(30)]
    sample = format_sample("Opening " + "and so on " * 500 + "closing.", " ".join(ending))
    metrics = {"seconds/step": 2.0, "loss": math.nan, "validation/perplexity": 3e195}

    with progress.show_progress() as show:
        show(Progress("mle", step, 100, metrics, sample))

    assert {*ending, "closing.", "nan,", "3.00e+195"} <= set(re.findall(r"[\w.,+]+", plain(screen)))
    assert "Opening" not in screen.getvalue()


def plain(screen):
    return re.sub(r"\x1b\[[\d;?]*\w", "", screen.getvalue())


def test_tables_print_huge_and_non_finite_figures_short():
    done = {"steps": 5600, "perplexity": 3e195, "reward/a_before": -1e30, "reward/a": math.inf}

    assert phases({"mle": done})[1] == ["mle", "5600", "3.00e+195", "-1.00e+30", "inf"]
    assert MEASURES["perplexity"].number(3e195, signed=True) == "+3.00e+195"
