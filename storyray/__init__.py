"""Train story generators with reinforcement learning on Ray.

Each command is also a function here. The functions are imported on first use, since torch and Ray
take seconds to import and some hosts have no Ray.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from storyray.cores import openmp_variables
from storyray.errors import StoryrayError

if TYPE_CHECKING:
    from storyray.api.cluster import doctor as doctor
    from storyray.api.cluster import workspace as workspace
    from storyray.api.demo import demo as demo
    from storyray.api.evaluate import evaluate as evaluate
    from storyray.api.evaluate import report as report
    from storyray.api.export import export as export
    from storyray.api.generate import generate as generate
    from storyray.api.generate import load as load
    from storyray.api.narrate import narrate as narrate
    from storyray.api.reward import fit_reward as fit_reward
    from storyray.api.score import score as score
    from storyray.api.study import create_study as create_study
    from storyray.api.study import rate_study as rate_study
    from storyray.api.study import score_study as score_study
    from storyray.api.train import train as train
    from storyray.api.tune import tune as tune
    from storyray.bench.credit import bench_credit as bench_credit
    from storyray.bench.ddpg import bench_ddpg as bench_ddpg
    from storyray.bench.mle import bench_mle as bench_mle
    from storyray.bench.preparation import bench_preparation as bench_preparation
    from storyray.bench.rollouts import bench_rollouts as bench_rollouts
    from storyray.bench.scaling import bench_scaling as bench_scaling
    from storyray.data.reading import read_stories as read_stories
    from storyray.narrative.environment import StoryEnv as StoryEnv

__version__ = "0.1.0"

os.environ.update(openmp_variables())  # OpenMP reads them once, when torch is imported

_MODULES = {
    "StoryEnv": "narrative.environment",
    "bench_credit": "bench.credit",
    "bench_ddpg": "bench.ddpg",
    "bench_mle": "bench.mle",
    "bench_preparation": "bench.preparation",
    "bench_rollouts": "bench.rollouts",
    "bench_scaling": "bench.scaling",
    "create_study": "api.study",
    "demo": "api.demo",
    "doctor": "api.cluster",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "fit_reward": "api.reward",
    "generate": "api.generate",
    "load": "api.generate",
    "narrate": "api.narrate",
    "rate_study": "api.study",
    "read_stories": "data.reading",
    "report": "api.evaluate",
    "score": "api.score",
    "score_study": "api.study",
    "train": "api.train",
    "tune": "api.tune",
    "workspace": "api.cluster",
}
__all__ = ["StoryrayError", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'storyray' has no attribute '{name}'")
    return getattr(importlib.import_module(f"storyray.{_MODULES[name]}"), name)
