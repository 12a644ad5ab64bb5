"""Reward functions, good and bad, as users write them."""

import multiprocessing
import os
import re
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
        Path(texts[0]).write_text(str(pool.apply(os.getpid)))
        pool.apply(time.sleep, [600])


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
