"""`storyray bench preparation`: measures how preparing a corpus scales with its size."""

import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from storyray.data.preparation import load_stories
from storyray.data.reading import read_whole_stories
from storyray.data.tokenizer import Tokenizer
from storyray.endings.settings import EndingSettings
from storyray.systems.recipes import load_settings


def bench_preparation(data: str | Path) -> dict[str, Any]:
    """Times what `train` does before it starts Ray, on the corpus and on ten copies of it."""
    with tempfile.TemporaryDirectory(prefix="storyray-") as scratch:
        path = Path(scratch, "stories.jsonl")
        once, tenfold = _measure(data, 1, path), _measure(data, 10, path)
    return {
        "time_growth": tenfold["seconds"] / once["seconds"],
        "memory_growth": tenfold["peak_megabytes"] / once["peak_megabytes"],
        "once": once,
        "tenfold": tenfold,
    }


def _measure(data: str | Path, copies: int, path: Path) -> dict[str, float]:
    with path.open("w", encoding="utf-8") as file:
        for story in read_whole_stories(data):
            for copy in range(copies):  # numbered, so that no two are the same story
                print(json.dumps([f"{copy} {story.sentences[0]}", *story.sentences[1:]]), file=file)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(_prepare, path).result()


def _prepare(path: Path) -> dict[str, float]:
    import resource  # which Windows lacks

    settings, start = load_settings("cpu"), time.perf_counter()
    assert isinstance(settings, EndingSettings)
    with load_stories(path, settings.data) as stories:
        stories.encode(Tokenizer.train(stories.training_sentences(), settings.tokenizer))
        stories.describe()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "stories": len(stories),
        "seconds": time.perf_counter() - start,
        "peak_megabytes": peak * (1 if sys.platform == "darwin" else 1024) / 1e6,
    }
