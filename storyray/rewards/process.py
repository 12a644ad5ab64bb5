"""Runs a user's reward function in a child process, since only a process can be stopped."""

import contextlib
import json
import os
import re
import subprocess
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from storyray.errors import StoryrayError
from storyray.rewards import host, supervisor

_SCOPE: ContextVar[contextlib.ExitStack] = ContextVar("scope")


@contextlib.contextmanager
def closing_functions() -> Iterator[None]:
    """Closes each function that is loaded inside the block, even if a traceback still holds it."""
    with contextlib.ExitStack() as stack:
        stack.callback(_SCOPE.reset, _SCOPE.set(stack))
        yield


class FunctionProcess:
    def __init__(self, name: str, timeout: float, folder: Path | None = None) -> None:
        """`name` is `module:name`, of a module that is installed or in the working `folder`."""
        path = [str(folder or Path.cwd()), *sys.path]
        command = [sys.executable, "-P", host.__file__, json.dumps([name, timeout, path])]
        if os.name == "posix":
            command = [sys.executable, "-P", supervisor.__file__, *command]
        self._process = subprocess.Popen(
            command,
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # so that Ctrl-C does not end the supervisor
        )
        self.close = weakref.finalize(self, _stop, self._process)
        """Ends the function and all that it started. Dropping the object does so too."""
        if scope := _SCOPE.get(None):
            scope.callback(self.close)
        self._receive(max(timeout, host.SECONDS_TO_IMPORT))
        self._timeout = timeout

    def __call__(self, texts: Sequence[str]) -> list[float]:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # it has died, which `_receive` will report
            print(json.dumps(list(texts)), file=self._process.stdin, flush=True)
        return self._receive(self._timeout)

    def _receive(self, seconds: float) -> list[float]:
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if line.startswith("Timeout"):
            stacks = self._process.stdout.read()
            frame = re.search(r'File "(.*)", line (\d+)', stacks.strip().rpartition("\n\n")[2])
            where = f", at {frame[1]}:{frame[2]}" if frame else ""
            raise StoryrayError(f"It gave no answer in {seconds:g} seconds (its timeout){where}.")
        answer: dict[str, Any] = json.loads(line) if line else {"status": self._process.wait()}
        if "status" in answer:
            raise StoryrayError(f"It ended its process, with status {answer['status']}.")
        if "error" in answer:
            raise StoryrayError(f"It {answer['error']}.")
        return list(answer["scores"] or [])


def _stop(process: "subprocess.Popen[str]") -> None:
    process.communicate("\n")  # its output closes only when every process has ended
