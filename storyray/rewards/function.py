"""A user's reward function. It runs in a child process, since only a process can be stopped."""

import contextlib
import json
import re
import subprocess
import sys
import weakref
from collections.abc import Sequence
from pathlib import Path

from storyray.errors import StoryrayError
from storyray.rewards import host


class Function:
    def __init__(self, name: str, timeout: float) -> None:
        """`name` is `module:name`, of a module that is installed or in the working folder."""
        path = [str(Path.cwd()), *sys.path]
        self._process = subprocess.Popen(
            [sys.executable, "-P", host.__file__, json.dumps([name, timeout, path])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # so that whatever it starts can be ended with it
        )
        weakref.finalize(self, _end, self._process)
        self._listen(max(timeout, host.SECONDS_TO_IMPORT))
        self._timeout = timeout

    def __call__(self, texts: Sequence[str]) -> list[float]:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # it has died, which listening will show
            print(json.dumps(list(texts)), file=self._process.stdin, flush=True)
        return self._listen(self._timeout)

    def _listen(self, seconds: float) -> list[float]:
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if line.startswith("Timeout"):
            stacks = self._process.stdout.read()
            place = re.search(r'File "(.*)", line (\d+)', stacks.strip().rpartition("\n\n")[2])
            where = f", at {place[1]}:{place[2]}" if place else ""
            raise StoryrayError(f"It gave no answer in {seconds:g} seconds (its timeout){where}.")
        if not line:
            raise StoryrayError(f"It ended its process, with status {self._process.wait()}.")
        answer = json.loads(line)
        if "error" in answer:
            raise StoryrayError(f"It {answer['error']}.")
        return list(answer["scores"] or [])


def _end(process: "subprocess.Popen[str]") -> None:
    with contextlib.suppress(OSError), process:  # it may have gone already
        host.end_group(process.pid)
