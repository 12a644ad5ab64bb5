"""Runs the command as a user does, and injects faults at chosen moments."""

import contextlib
import fcntl
import os
import select
import signal
import subprocess
import time
from dataclasses import dataclass, field
from signal import Signals

import psutil

from tests.command import STORYRAY

TITLES = {
    "sampler": "SamplerActor",
    "scorer": "ScorerActor",
    "trainer": "RayTrainWorker",
    "runner": "DDPGEnvRunner",
}
_TIMEOUT = 300


@dataclass(frozen=True)
class Fault:
    victim: str
    """A key of TITLES, or `driver`; or `terminal`, for the driver's whole process group."""
    signal: Signals
    phase: str
    step: int
    mid_checkpoint: bool = False
    """Injects it when half of that step's checkpoint is written. It must kill the writer."""
    before_results: bool = False
    """Injects it at the phase's end, with its models saved and results.json not yet written."""

    def __str__(self):
        moment = "in the checkpoint of" if self.mid_checkpoint else "after"
        moment = "before the results of" if self.before_results else moment
        return f"{self.signal.name} to the {self.victim} {moment} {self.phase} step {self.step}"


@dataclass
class FaultLog:
    """The standard error of each start of the command, and how long each graceful stop took."""

    stderr: list[str] = field(default_factory=list)
    seconds_to_stop: list[float] = field(default_factory=list)


def run_with_faults(arguments, run, faults, log):
    """Injects the faults in turn, restarting the command whenever it dies, until the run ends."""
    fault_log, command, processes = FaultLog(), _Command(arguments, log), set()
    try:
        for fault in faults:
            with _at(fault, run, command):
                family = {command.process, *command.process.children(recursive=True)}
                processes |= family
                injected = time.monotonic()
                _inject(fault, command.process, family)
            if fault.victim in ("driver", "terminal"):
                fault_log.stderr.append(command.finish())
                assert command.process.returncode, f"the run was over before {fault}"
                if fault.signal != signal.SIGKILL:
                    assert survivors(family) == []
                    fault_log.seconds_to_stop.append(time.monotonic() - injected)
                command = _Command(arguments, log)
        fault_log.stderr.append(command.finish())
        assert command.process.returncode == 0, fault_log.stderr[-1]
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes |= {command.process, *command.process.children(recursive=True)}
        for member in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    return fault_log


def survivors(family):
    def alive(member):
        with contextlib.suppress(psutil.NoSuchProcess):
            return member.is_running() and member.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while (left := list(filter(alive, family))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left


class _Command:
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
        deadline = time.monotonic() + _TIMEOUT
        while not (found := condition()):
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.02)
        return found

    def finish(self):
        self.process.wait(_TIMEOUT)
        return self.log.read_text()


@contextlib.contextmanager
def _at(fault, run, command):
    """Waits for the fault's moment. A named pipe in place of a partial file pauses its writer."""
    if fault.before_results:
        command.wait_for(lambda: run.checkpoints.latest_step(fault.phase))
        with _pipe(partial := run.path / ".results.json.partial") as (pipe, hang_up):
            assert fault.phase not in run.results, f"the phase was over before {fault}"
            partial.write_bytes(bytes(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)))  # or they would fit
            command.wait_for(lambda: not hang_up.poll(0))
            partial.unlink()
            yield
    elif fault.mid_checkpoint:
        command.wait_for(lambda: run.exists)
        partial = run.checkpoints.folder / f".{fault.phase}-{fault.step:07d}.safetensors.partial"
        partial.parent.mkdir(exist_ok=True)
        with _pipe(partial) as (pipe, _):
            written = command.wait_for(lambda: pipe.read(2000))
            partial.unlink()
            partial.write_bytes(written)
            yield
    else:
        command.wait_for(lambda: run.checkpoints.latest_step(fault.phase) >= fault.step)
        assert fault.phase not in run.results, f"the phase was over before {fault}"
        yield


@contextlib.contextmanager
def _pipe(path):
    """Yields a named pipe's reading end, and a poll that says when its writer has gone."""
    os.mkfifo(path)
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 4096)
        hang_up = select.poll()
        hang_up.register(pipe, select.POLLHUP)
        yield pipe, hang_up
        # Were the pipe closed first, its writer would see an error and not die in the middle.
        assert hang_up.poll(1000 * _TIMEOUT), "the file's writer should have died"


def _inject(fault, driver, family):
    if fault.victim == "terminal":
        os.killpg(driver.pid, fault.signal)
    elif fault.victim == "driver":
        driver.send_signal(fault.signal)
    else:
        victim = min(filter(_titled(TITLES[fault.victim]), family), key=lambda each: each.pid)
        victim.send_signal(fault.signal)


def _titled(title):
    def matches(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return title in " ".join(process.cmdline())

    return matches
