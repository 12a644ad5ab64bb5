"""Timing several ways of doing one thing, in turn."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from storyray.data.tokens import PAD
from storyray.models.hardware import Hardware


def time_in_turn(
    sides: Mapping[str, Callable[[int], object]], repeats: int, hardware: Hardware
) -> dict[str, list[float]]:
    """Each side's seconds for turns 1 to `repeats`. Turn 0 warms up.

    Taking turns spreads any drift in the machine's speed over all the sides alike.
    """
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(repeats + 1):
        for name, side in sides.items():
            seconds[name].append(seconds_of(partial(side, turn), hardware))
    return {name: turns[1:] for name, turns in seconds.items()}


def contexts_in_turn(stored: Tensor, count: int, turn: int) -> Tensor:
    """The next `count` of the `stored` contexts for each turn, with no spare padding."""
    chosen = stored[(torch.arange(count) + turn * count) % len(stored)]
    return chosen[:, : int((chosen != PAD).sum(1).max())]


def seconds_of(work: Callable[[], object], hardware: Hardware) -> float:
    start = time.perf_counter()
    work()
    hardware.synchronize()
    return time.perf_counter() - start


def ratio(seconds: Mapping[str, Sequence[float]], over: str, under: str) -> float:
    """The median of each turn's ratio, since the work can differ from turn to turn."""
    return statistics.median(a / b for a, b in zip(seconds[over], seconds[under], strict=True))


def spreads(seconds: Mapping[str, Sequence[float]]) -> dict[str, dict[str, float]]:
    return {
        f"seconds_{name}": {
            "median": statistics.median(turns),
            "min": min(turns),
            "max": max(turns),
        }
        for name, turns in seconds.items()
    }


def conditions(hardware: Hardware) -> dict[str, str | int]:
    on_gpu = hardware.device.type == "cuda"
    return {
        "dtype": str(hardware.dtype).removeprefix("torch."),
        "device": torch.cuda.get_device_name(hardware.device)
        if on_gpu
        else f"{platform.machine()} CPU",
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }
