"""Reward functions, good and bad, as users write them."""

import multiprocessing
import os
import re
import subprocess
import sys
import time
from pathlib import Path


def brevity(texts):
    print("a reward may print", file=sys.stdout)
    return [-len(text) / 100 for text in texts]


def as_array(texts):
    import numpy as np

    return np.array([len(text) for text in texts], np.float32)


def as_truths(texts):
    return (text.startswith("Ž") for text in texts)


def sentences(texts):
    return [text.count(".") for text in texts]


def voyages(texts):
    return [len(re.findall("cabin|anchor", text)) for text in texts]


def only_a_few(texts):
    if len(texts) > 2:
        raise ValueError("too many")
    return brevity(texts)


def raises(texts):
    return 1 / 0


def sleeps(texts):
    time.sleep(600)


def sleeps_in_a_pool(texts):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(time.sleep, [600])


def starts_processes(texts):
    """Once in each process: a child, one in its own session, and a daemon with no environment."""
    if "STARTED" not in os.environ:
        os.environ["STARTED"] = "yes"
        pids = [subprocess.Popen(["sleep", "600"], start_new_session=own).pid for own in (0, 1)]
        daemon = ["/bin/sh", "-c", "sleep 600 >&- & echo $!"]
        pids.append(int(subprocess.check_output(daemon, env={}, start_new_session=True)))
        with Path(os.environ["REWARD_PIDS"]).open("a") as file:
            print(os.getpid(), *pids, file=file)
    if texts[0] in ("raises", "sleeps", "dies"):
        globals()[texts[0]](texts)
    return brevity(texts)


def brevity_from_a_file(texts):
    return brevity(texts) if Path("pyproject.toml").read_text() else None


def backtracks(texts):
    re.fullmatch(r"(a+)+b", "a" * 99)  # which holds the interpreter's lock


def not_a_number(texts):
    return [0.0, float("nan")]


def too_few(texts):
    return [1.0]


def one_for_all(texts):
    return 1.0


def columns(texts):
    return [[1.0, 2.0] for _ in texts]


def exits(texts):
    sys.exit(3)


def dies(texts):
    os._exit(3)


def constant(texts):
    return [1] * len(texts)
