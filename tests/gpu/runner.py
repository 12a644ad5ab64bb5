"""Runs commands side by side under a deadline, and measures their time and memory."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, STDOUT
from threading import Event

import psutil

from tests.gpu import probe

ROOT = Path(__file__).parents[2]
POLL_SECONDS = 0.25
QUOTED_LINES = 20


@dataclass(frozen=True)
class Part:
    name: str
    command: list[str]


@dataclass(frozen=True)
class Result:
    name: str
    outcome: str  # passed, FAILED or TIMED OUT
    seconds: float
    gpu_bytes: int
    host_bytes: int
    log: Path


def run_side_by_side(parts, logs, deadline):
    """Returns each part's result. `deadline` is on the clock of `time.monotonic`."""
    logs.mkdir(parents=True, exist_ok=True)
    stop = Event()
    with ThreadPoolExecutor(max(len(parts), 1)) as pool:
        try:
            return list(pool.map(lambda part: _run(part, logs, deadline, stop), parts))
        finally:
            stop.set()  # after Ctrl-C, the pool would wait for the parts


def _run(part, logs, deadline, stop):
    log, started = logs / f"{part.name}.log", time.monotonic()
    with log.open("w") as output, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as notes:
        path = [*probe.__path__, str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(path), probe.FOLDER: notes}
        process = psutil.Popen(
            part.command, stdin=DEVNULL, stdout=output, stderr=STDOUT, cwd=ROOT, env=env
        )
        family, gpu_bytes, host_bytes = {process}, 0, 0
        try:
            while process.poll() is None and time.monotonic() < deadline and not stop.is_set():
                family |= _descendants(process)
                resident = _resident_bytes(family)
                reserved = [note.gpu_bytes for note in probe.read(notes) if note.pid in resident]
                gpu_bytes = max(gpu_bytes, sum(reserved))
                host_bytes = max(host_bytes, sum(resident.values()))
                stop.wait(POLL_SECONDS)
            outcome = {0: "passed", None: "TIMED OUT"}.get(process.poll(), "FAILED")
        finally:
            kill(family | _descendants(process))
    seconds = time.monotonic() - started
    print(f"{part.name}: {outcome} after {seconds:.0f} s", flush=True)
    return Result(part.name, outcome, seconds, gpu_bytes, host_bytes, log)


def _descendants(process):
    with suppress(psutil.NoSuchProcess):
        return set(process.children(recursive=True))
    return set()


def _resident_bytes(processes):
    """Maps the id of each process that is still alive to its resident memory."""
    sizes = {}
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running():
                sizes[process.pid] = process.memory_info().rss
    return sizes


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def report(results):
    """The end of each failed part's log, and then a table with a row for every part."""
    lines = []
    for result in results:
        if result.outcome != "passed":
            lines += ["", f"The end of {result.log}:", *_lines(result.log)[-QUOTED_LINES:]]
    row = "{:<18} {:<9} {:>7} {:>7} {:>8}  {}".format
    lines += ["", row("part", "result", "seconds", "GPU GiB", "host GiB", "last line")]
    for result in results:
        peaks = (f"{size / 2**30:.2f}" for size in (result.gpu_bytes, result.host_bytes))
        last = "".join(_lines(result.log)[-1:])[:200]
        lines.append(row(result.name, result.outcome, f"{result.seconds:.0f}", *peaks, last))
    lines += [
        "",
        "Memory is the peak of the sum over a part's processes. On the GPU it is what torch had",
        "reserved, without the CUDA contexts. On the host, shared pages count in every process.",
    ]
    return "\n".join(lines) + "\n"


def _lines(log):
    return [line for line in log.read_text("utf-8", "replace").splitlines() if line.strip()]
