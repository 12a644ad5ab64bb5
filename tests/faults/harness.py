"""Runs the command as a user does, and harms it at chosen moments."""

import contextlib
import fcntl
import os
import select
import signal
import subprocess
import time
from dataclasses import dataclass, field

import psutil

from tests.command import STORYRAY

TITLES = {
    "sampler": "SamplerActor",
    "scorer": "ScorerActor",
    "trainer": "RayTrainWorker",
    "runner": "DDPGEnvRunner",
}
_PATIENCE = 300


@dataclass(frozen=True)
class Fault:
    victim: str
    """A key of TITLES, or `driver`; or `terminal`, for the driver's whole process group."""
    how: signal.Signals
    phase: str
    step: int
    mid_checkpoint: bool = False
    """With half of that step's checkpoint written. Only its writer's death can follow that."""
    before_results: bool = False
    """At the phase's last step, with its models saved and results.json not yet written."""

    def __str__(self):
        moment = "in the checkpoint of" if self.mid_checkpoint else "after"
        moment = "before the results of" if self.before_results else moment
        return f"{self.how.name} to the {self.victim} {moment} {self.phase} step {self.step}"


@dataclass
class Ordeal:
    """What each start of the command said, and how long each polite stop took."""

    said: list[str] = field(default_factory=list)
    seconds_to_stop: list[float] = field(default_factory=list)


def suffer(arguments, run, faults, log):
    """Strikes in turn, gives the same command again at once whenever the driver has gone, and
    returns when the run has finished."""
    ordeal, started, everyone = Ordeal(), _Started(arguments, log), set()
    try:
        for fault in faults:
            with _at(fault, run, started):
                family = {started.process, *started.process.children(recursive=True)}
                everyone |= family
                struck = time.monotonic()
                _strike(fault, started.process, family)
            if fault.victim in ("driver", "terminal"):
                ordeal.said.append(started.finish())
                assert started.process.returncode, f"the run was over before {fault}"
                if fault.how != signal.SIGKILL:
                    assert survivors(family) == []
                    ordeal.seconds_to_stop.append(time.monotonic() - struck)
                started = _Started(arguments, log)
        ordeal.said.append(started.finish())
        assert started.process.returncode == 0, ordeal.said[-1]
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            everyone |= {started.process, *started.process.children(recursive=True)}
        for member in everyone:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    return ordeal


def survivors(family):
    def alive(member):
        with contextlib.suppress(psutil.NoSuchProcess):
            return member.is_running() and member.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while (left := list(filter(alive, family))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left


class _Started:
    def __init__(self, arguments, log):
        self.log = log
        with log.open("w") as file:  # not a pipe, which an orphan could hold open
            self.process = psutil.Popen(
                [*STORYRAY, *map(str, arguments)],
                stdout=subprocess.DEVNULL,
                stderr=file,
                start_new_session=True,
                # A shell's background job, as these tests may be, passes on that SIGINT is ignored.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def wait_for(self, condition):
        deadline = time.monotonic() + _PATIENCE
        while not (found := condition()):
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.02)
        return found

    def finish(self):
        self.process.wait(_PATIENCE)
        return self.log.read_text()


@contextlib.contextmanager
def _at(fault, run, started):
    """A file is caught by a pipe in the place of its partial file, which holds its writer."""
    if fault.before_results:
        started.wait_for(lambda: run.checkpoints.latest_step(fault.phase))
        with _pipe(partial := run.path / ".results.json.partial") as (pipe, hang_up):
            assert fault.phase not in run.results, f"the phase was over before {fault}"
            partial.write_bytes(bytes(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)))  # or they would fit
            started.wait_for(lambda: not hang_up.poll(0))
            partial.unlink()
            yield
    elif fault.mid_checkpoint:
        started.wait_for(lambda: run.exists)
        partial = run.checkpoints.folder / f".{fault.phase}-{fault.step:07d}.safetensors.partial"
        partial.parent.mkdir(exist_ok=True)
        with _pipe(partial) as (pipe, _):
            written = started.wait_for(lambda: pipe.read(2000))
            partial.unlink()
            partial.write_bytes(written)
            yield
    else:
        started.wait_for(lambda: run.checkpoints.latest_step(fault.phase) >= fault.step)
        assert fault.phase not in run.results, f"the phase was over before {fault}"
        yield


@contextlib.contextmanager
def _pipe(path):
    """A named pipe's reading end, and a poll that says when its writer has gone."""
    os.mkfifo(path)
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 4096)
        hang_up = select.poll()
        hang_up.register(pipe, select.POLLHUP)
        yield pipe, hang_up
        # Were the pipe closed first, its writer would see an error and not die in the middle.
        assert hang_up.poll(1000 * _PATIENCE), "the file's writer should have died"


def _strike(fault, driver, family):
    if fault.victim == "terminal":
        os.killpg(driver.pid, fault.how)
    elif fault.victim == "driver":
        driver.send_signal(fault.how)
    else:
        min(filter(_titled(TITLES[fault.victim]), family), key=lambda p: p.pid).send_signal(
            fault.how
        )


def _titled(title):
    def matches(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return title in " ".join(process.cmdline())

    return matches
