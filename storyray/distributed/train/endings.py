"""Trains an ending generator's run on Ray Train."""

from collections.abc import Callable

import ray

from storyray.data.corpus import Splits
from storyray.distributed.train.launch import TrainWorker, launch
from storyray.endings.run import EndingRun
from storyray.endings.training.trainer import train_endings
from storyray.errors import StoryrayError
from storyray.training.progress import Progress


def train_on_ray(
    run: EndingRun,
    splits: Splits,
    resumed: bool,
    report: Callable[[Progress], None],
    until: str | None = None,
) -> None:
    """Runs all phases in one `fit()`, because each `fit()` takes many seconds to start."""
    shared = ray.put(splits)  # once; trainers on any node then read it in place

    def job(worker: TrainWorker) -> None:
        if not run.exists:
            raise StoryrayError(
                f"A trainer's node cannot see {run.path}. Use a bucket or a shared mount."
            )
        train_endings(
            run, ray.get(shared), worker.dist, worker.start_workers, worker.send, resumed, until
        )

    try:
        launch(job, run.settings, report)
    except ray.train.WorkerGroupError as error:
        cause = str(next(iter(error.worker_failures.values()), error)).strip()
        raise StoryrayError(
            f"A trainer failed, more often than resources.max_failures allows:\n{cause}\n"
            f"Logs are in {run.path / 'logs'}. The same command resumes the run."
        ) from error
