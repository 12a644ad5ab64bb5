"""The process in which a user's function runs. It is a script, and imports nothing of storyray.

It reads a JSON list of texts from each line, and answers with `scores` or an `error`. The first
answer, which comes unasked, says whether the function could be imported. An empty line ends it.
"""

import faulthandler
import importlib
import json
import os
import sys
import traceback
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TextIO

SECONDS_TO_IMPORT = 300


class BadReturnValue(Exception):
    pass


def _as_scores(returned: Any, texts: list[str]) -> list[float]:
    """Validates what a function returned, which may be a list, an array or a tensor."""
    try:
        if isinstance(returned, str | bytes | dict | set):
            raise TypeError
        values = list(returned.tolist() if hasattr(returned, "tolist") else returned)
    except TypeError:
        raise BadReturnValue(f"returned {returned!r:.60}, and not a list of numbers") from None
    if len(values) != len(texts):
        raise BadReturnValue(f"returned {len(values)} scores for {len(texts)} texts")
    for value, text in zip(values, texts, strict=True):
        if not (hasattr(value, "__float__") and abs(float(value)) < 1e30):
            raise BadReturnValue(
                f"returned {value!r:.60} for {text!r:.200}. Each must be a finite number"
            )
    return list(map(float, values))


def _answer(work: Callable[[], Any], seconds: float, answers: TextIO) -> None:
    # Its timer needs no interpreter lock, so it ends even a call that is stuck in C.
    faulthandler.dump_traceback_later(seconds, exit=True, file=answers)
    try:
        answer = {"scores": work()}
    except BadReturnValue as error:
        answer = {"error": str(error)}
    except (Exception, SystemExit) as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        is_ours = last.filename.startswith(("<", __file__))
        where = "" if is_ours else f", at {last.filename}:{last.lineno}"
        answer = {"error": f"raised {type(error).__name__}: {error}{where}"}
    faulthandler.cancel_dump_traceback_later()
    print(json.dumps(answer), file=answers, flush=True)


def _serve(name: str, seconds: float, path: list[str]) -> None:
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    if os.name == "posix":  # or a pool's worker would hold the pipe open, and hide a timeout
        os.register_at_fork(after_in_child=answers.close)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # so that the function may print
    sys.path[:] = path
    module, _, attribute = name.partition(":")
    loaded = []

    def load() -> None:
        loaded.append(attrgetter(attribute)(importlib.import_module(module)))

    def call() -> list[float]:
        return _as_scores(loaded[0](list(texts)), texts)

    _answer(load, max(seconds, SECONDS_TO_IMPORT), answers)
    while loaded and (line := requests.readline().strip()):
        texts = json.loads(line)
        _answer(call, seconds, answers)


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
