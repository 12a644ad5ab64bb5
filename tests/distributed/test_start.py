"""How a private Ray is started. `ray.init` is replaced, so none is."""

import subprocess
import sys

import psutil
import pytest
import ray
import torch

from storyray.distributed.session import connect, private_folder
from storyray.errors import StoryrayError


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "shutdown", lambda: None)


@pytest.mark.parametrize(("available", "expected"), [(True, 2), (False, 0)])
def test_it_counts_only_the_gpus_that_torch_can_use(monkeypatch, available, expected):
    options = {}
    monkeypatch.setattr(ray, "init", options.update)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)

    with connect("local"):
        assert options["num_gpus"] == expected


def test_a_start_that_times_out_is_one_clear_error_and_leaves_no_process(monkeypatch):
    sleep, daemons = [sys.executable, "-c", "import time; time.sleep(60)"], []

    def time_out(**options):
        daemons.append(psutil.Popen([*sleep, f"--temp_dir={options['_temp_dir']}"]))
        raise Exception("The current node timed out during startup.")

    monkeypatch.setattr(ray, "init", time_out)
    with subprocess.Popen(sleep) as unrelated:
        try:
            with pytest.raises(StoryrayError, match=r"overloaded.*timed out"), connect("local"):
                pass
            assert daemons[0].wait(10) != 0
            assert unrelated.poll() is None
        finally:
            unrelated.kill()
    assert private_folder() is None
