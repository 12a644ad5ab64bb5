import os
import subprocess
import sys

import pytest

from storyray.cores import openmp_variables

START = """
import os, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from storyray.distributed.cluster.capacity import read_capacity
from storyray.distributed.session import connect
with connect("local"):
    import ray
    spin = ray.get(ray.remote(lambda: os.environ["GOMP_SPINCOUNT"]).remote())
    print(read_capacity().nodes[0].cpus, spin)
"""


def without_openmp():
    return {name: value for name, value in os.environ.items() if "OMP_" not in name}


@pytest.mark.skipif(sys.platform != "linux", reason="it asks GNU's OpenMP for its settings")
def test_torchs_threads_spin_only_briefly():
    command = [sys.executable, "-c", "import storyray, torch"]
    env = without_openmp() | {"OMP_DISPLAY_ENV": "verbose"}
    shown = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stderr
    assert "GOMP_SPINCOUNT = '3000'" in shown


def test_a_users_own_wait_policy_wins(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "active")
    assert openmp_variables() == {}


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux sets an affinity")
def test_a_private_ray_counts_the_cores_that_it_may_use_and_its_workers_spin_briefly():
    command = [sys.executable, "-c", START]
    done = subprocess.run(command, env=without_openmp(), capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["1.0", "3000"]
