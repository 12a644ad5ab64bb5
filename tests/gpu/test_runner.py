"""`make test-gpu` itself, as far as it can be tested without a GPU."""

import os
import subprocess
import sys
import time

import psutil
import pytest

from tests.faults.harness import survivors
from tests.gpu import parts, probe
from tests.gpu.runner import ROOT, Part, report, run_side_by_side

HANG = """
import subprocess, time
child = subprocess.Popen(["sleep", "99"], start_new_session=True)
print(child.pid, flush=True)
time.sleep(99)
"""
HOLD_MEMORY = """
import sys, time, types
cuda = types.SimpleNamespace(is_initialized=lambda: True, max_memory_reserved=lambda: 3 * 2**30)
sys.modules["torch.cuda"], held = cuda, b"x" * 2**27
time.sleep(1.5)
"""


def python(name, code):
    return Part(name, [sys.executable, "-c", code])


def run_checks(*arguments, **env):
    command = [sys.executable, "-m", "tests.gpu", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | env)


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    done = run_checks("--logs", tmp_path, CUDA_VISIBLE_DEVICES="")

    assert done.returncode == 1
    assert done.stderr.startswith("There is no GPU")
    assert list(tmp_path.iterdir()) == []


def test_a_failure_or_a_hang_hides_no_other_part_and_leaves_no_process(tmp_path):
    stage = [python("fails", "import absent"), python("hangs", HANG), python("holds", HOLD_MEMORY)]

    results = run_side_by_side(stage, tmp_path, time.monotonic() + 5)

    _, hung, held = results
    assert [result.outcome for result in results] == ["FAILED", "TIMED OUT", "passed"]
    assert hung.seconds < 10
    orphan = int(hung.log.read_text())
    assert survivors([each for each in psutil.process_iter() if each.pid == orphan]) == []
    assert held.gpu_bytes == 3 * 2**30
    assert held.host_bytes > 2**27 > hung.host_bytes
    rows = {line.split()[0]: line for line in report(results).splitlines() if line}
    assert rows["fails"].endswith("No module named 'absent'")
    assert " 3.00 " in rows["holds"]


def test_a_role_that_held_no_gpu_memory_fails_its_part(tmp_path, monkeypatch):
    held = {"trainer": 2**30, "sampler": 2**30, "scorer": 0}
    notes = [probe.Note(0, f"ray::{parts.TITLES[role]}", size) for role, size in held.items()]
    monkeypatch.setenv(probe.FOLDER, str(tmp_path))
    monkeypatch.setattr(probe, "read", lambda folder: notes)

    with pytest.raises(AssertionError, match="a scorer held no GPU memory"):
        parts.check_roles(parts.Setup(tmp_path, rehearsal=False))


@pytest.mark.slow
@pytest.mark.ray
def test_every_part_passes_a_rehearsal_on_the_cpu(tmp_path):
    done = run_checks("--rehearse", "--logs", tmp_path)

    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split() for line in (tmp_path / "summary.txt").read_text().splitlines()]
    assert [row[0] for row in rows if row[1:2] == ["passed"]] == list(parts.PARTS)
    assert {log.stem for log in tmp_path.glob("*.log")} == set(parts.PARTS)
