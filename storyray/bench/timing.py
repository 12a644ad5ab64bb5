"""Times several implementations of one task, and reports the timings."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from storyray.data.tokens import PAD
from storyray.models.hardware import Hardware
from storyray.models.rollouts import advance_trie, trie_roots


def time_in_turn(
    sides: Mapping[str, Callable[[int], object]], repeats: int, hardware: Hardware
) -> dict[str, list[float]]:
    """Calls each side with each turn's number, and returns its seconds. Turn 0 is the warm-up.

    Taking turns spreads any drift in the machine's speed over all the sides alike.
    """
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(repeats + 1):
        for name, side in sides.items():
            seconds[name].append(seconds_of(partial(side, turn), hardware))
    return {name: turns[1:] for name, turns in seconds.items()}


def contexts_in_turn(stored: Tensor, count: int, turn: int) -> Tensor:
    """Returns a turn's batch of `count` of the `stored` contexts, with no spare padding."""
    batch = stored[(torch.arange(count) + turn * count) % len(stored)]
    return batch[:, : int((batch != PAD).sum(1).max())]


def seconds_of(work: Callable[[], object], hardware: Hardware) -> float:
    start = time.perf_counter()
    work()
    hardware.synchronize()
    return time.perf_counter() - start


def ratio(seconds: Mapping[str, Sequence[float]], over: str, under: str) -> float:
    """Returns the median of the turns' ratios, since the work can differ from turn to turn."""
    return statistics.median(a / b for a, b in zip(seconds[over], seconds[under], strict=True))


def report(hardware: Hardware, seconds: Mapping[str, Sequence[float]]) -> dict[str, object]:
    """Returns what every benchmark reports: where it ran, and the spread of each side's seconds."""
    on_gpu, cpu = hardware.device.type == "cuda", f"{platform.machine()} CPU"
    return {
        "dtype": str(hardware.dtype).removeprefix("torch."),
        "device": torch.cuda.get_device_name(hardware.device) if on_gpu else cpu,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    } | {
        f"seconds_{name}": {"median": statistics.median(s), "min": min(s), "max": max(s)}
        for name, s in seconds.items()
    }


def count_prefixes(tokens: Tensor) -> int:
    """Counts the distinct unfinished prefixes of branches [B, P, T], which any design decodes."""
    nodes, total = trie_roots(tokens), len(tokens)
    for depth in range(tokens.shape[2] - 1):
        level = advance_trie(nodes, tokens[:, :, depth], forked=0, merge=True)
        nodes, total = level.nodes, total + len(level.tokens)
    return total
