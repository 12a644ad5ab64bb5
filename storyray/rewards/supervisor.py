"""A script that runs a command, and then ends every process that the command started.

It passes each line of its input on to the command. An empty line ends the command, and so does the
end of the input, which comes when the caller dies. Its last output is the command's exit status.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def _kill(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Kills the processes, and returns those that it was able to kill."""
    killed = []
    for process in processes:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process.kill()
            killed.append(process)
    return killed


def _forward(requests: IO[bytes]) -> None:
    with suppress(BrokenPipeError):  # the command has died
        while (line := sys.stdin.buffer.readline()).strip():
            requests.write(line)
            requests.flush()
    _kill(psutil.Process().children(recursive=True))


def _supervise(command: list[str]) -> None:
    if os.fork():  # Ray kills a worker's children as it exits, so the supervisor must not be one
        os._exit(0)
    if sys.platform == "linux":  # orphans, such as daemons, become children of this process
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no status can be read
    child = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    threading.Thread(target=_forward, args=(child.stdin,), daemon=True).start()
    while (ended := os.wait())[0] != child.pid:
        pass  # an adopted orphan has finished
    with suppress(ProcessLookupError, PermissionError):  # only Linux adopts orphans
        os.killpg(child.pid, signal.SIGKILL)
    while killed := _kill(psutil.Process().children()):  # each death may bring more orphans
        psutil.wait_procs(killed)
    with suppress(BrokenPipeError):  # the caller has died
        print(json.dumps({"status": os.waitstatus_to_exitcode(ended[1])}), flush=True)
    os._exit(0)  # a normal exit aborts while the other thread is reading


if __name__ == "__main__":
    _supervise(sys.argv[1:])
