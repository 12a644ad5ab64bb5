import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.command import STORYRAY, storyray

IMPORTED = """
import atexit, runpy, sys
atexit.register(lambda: print("imported:", *sorted({"ray", "torch"} & set(sys.modules))))
runpy.run_module("storyray", run_name="__main__")
"""


def heavy_imports(*arguments):
    command = [sys.executable, "-c", IMPORTED, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stdout.splitlines()[-1].split()[1:], done


def test_help_loads_neither_torch_nor_ray():
    imported, done = heavy_imports("--help")
    assert imported == []
    assert "generate" in done.stdout


def test_a_misspelt_setting_is_refused_before_anything_starts(tmp_path):
    imported, done = heavy_imports(
        "train", "smoke", "--data", "sample", "--out", tmp_path / "r", "mle.stepz=1"
    )

    assert (imported, done.returncode) == ([], 1)
    assert done.stderr == "Error: There is no setting 'mle.stepz'. Did you mean 'mle.steps'?\n"
    assert not (tmp_path / "r").exists()


def test_generate_prints_a_line_for_each_context_and_starts_no_ray(trained, tmp_path):
    (tmp_path / "s.csv").write_text(
        "context,last\nBo saw a kite. He saved up.,He won.\nMia ran. She fell. It hurt.,She cried."
    )

    imported, done = heavy_imports(
        "generate",
        trained.path,
        "--input",
        tmp_path / "s.csv",
        "data.columns.ending=last",
        "--json",
    )

    lines = [json.loads(line) for line in done.stdout.splitlines()[:-1]]
    assert imported == ["torch"]
    assert [len(line["context"]) for line in lines] == [2, 3]
    assert [list(ending) for line in lines for ending in line["endings"]] == [["text", "score"]] * 2


def test_data_show_takes_settings_and_prints_what_was_read(tmp_path):
    (tmp_path / "s.csv").write_text("id;body\n1;Zoë [bold]ran. She won. Bo lost.\n")
    settings, env = ["data.columns.text=body", "data.ending=2"], {"PYTHONIOENCODING": "ascii"}

    assert storyray("data", "show", tmp_path / "s.csv", *settings, env=os.environ | env).stdout == (
        '{"sentences": ["Zoë [bold]ran.", "She won. Bo lost."], '
        '"context": "Zoë [bold]ran.", "ending": "She won. Bo lost."}\n'
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data", "show", "bad.csv"], "bad.csv, line 2: sentence1 is empty"),
        (
            ["train", "smoke", "--data", "bad.csv", "--out", "run"],
            "bad.csv, line 2: sentence1 is empty",
        ),
        (["train", "smoke", "--data", "sample", "--out", "s3://me:pw@bucket/run"], "cannot hold"),
        (["generate", ".", "A story."], "is not a run"),
        (["generate", "."], "either a context"),
    ],
)
def test_bad_input_gets_one_line_and_no_traceback(tmp_path, arguments, message):
    (tmp_path / "bad.csv").write_text("sentence1,sentence2\n,B.\n")

    done = storyray(*arguments, check=False, cwd=tmp_path)

    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["bad.csv"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no full device")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--version > /dev/full", "Cannot write to standard output: No space left on device."),
        ("--help > /dev/full", "Cannot write to standard output: No space left on device."),
        ("--version >&-", "Standard output is closed. Redirect it to a file or to /dev/null."),
    ],
)
def test_a_full_or_closed_standard_output_gets_one_line(command, message):
    shell = ["sh", "-c", f'"$@" {command}', "sh", *STORYRAY]
    done = subprocess.run(shell, capture_output=True, text=True, check=False)

    assert (done.returncode, done.stderr) == (1, f"Error: {message}\n")


def test_a_pipe_that_nobody_reads_ends_the_command_in_silence():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        command = [*STORYRAY, "--version"]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, check=False)

    assert (done.returncode, done.stderr) == (1, b"")
