"""The `gpu` recipe's roles, placed by Ray on GPUs that it is only told of."""

import json
import shlex
import shutil

import pytest

from tests.cluster.hosts import ADDRESSES

pytestmark = pytest.mark.cluster

# The networks stay on the CPU. All that is asked of Ray is as on real GPUs.
PLACE = """
import json, ray, torch
from storyray.distributed.actors import pool
from storyray.distributed.session import connect
from storyray.distributed.train import launch, process_group
from storyray.systems.recipes import load_settings

def where(*_):
    return ray.util.get_node_ip_address(), [int(n) for n in ray.get_gpu_ids()]

class Idle:
    def __init__(self, *_): pass
    def where(self): return where()

def work(job, plan, settings, messages):
    found = {"trainers": where()}
    started = [pool._start(Idle, [], getattr(plan, role), "") for role in ("samplers", "scorers")]
    found["samplers"], found["scorers"] = ray.get([actor.where.remote() for (actor,) in started])
    messages.put({role: [*place, getattr(plan, role).gpus] for role, place in found.items()})

launch._work = work
launch.torch_config = lambda trainers: process_group.FileRendezvous("gloo")
with connect("auto"):
    launch.launch(None, load_settings("gpu"), lambda found: print("FOUND", json.dumps(found)))
"""
HEAD, WORKER = ADDRESSES["head"], ADDRESSES["worker"]


@pytest.mark.parametrize(
    ("head", "worker", "expected"),
    [
        ("--num-gpus=1", None, [[HEAD, [0], 0.52], [HEAD, [0], 0.24], [HEAD, [0], 0.24]]),
        ("--num-gpus=2", None, [[HEAD, [0], 1], [HEAD, [1], 0.5], [HEAD, [1], 0.5]]),
        (
            """--num-gpus=2 --resources='{"storyray_actors": 1}'""",
            """--num-gpus=1 --resources='{"storyray_trainers": 1}'""",
            [[WORKER, [0], 1], [HEAD, [0], 1], [HEAD, [1], 1]],
        ),
    ],
    ids=["one GPU", "two GPUs", "pools"],
)
def test_every_role_lands_where_the_manual_says(hosts, head, worker, expected):
    first, second = hosts("head"), hosts("worker")
    if not (first.home / "storyray").exists():
        shutil.copytree(hosts("laptop").home / "work" / "storyray", first.home / "storyray")
        shutil.copytree(first.home / "storyray", second.home / "storyray")
    for host in (first, second):
        # Without this file a head asks the cloud metadata addresses where it is.
        (host.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    start = "PYTHONPATH=~ RAY_AUTH_MODE=disabled ray start --disable-usage-stats --node-ip-address"
    try:
        first.run(f"{start} {HEAD} --head --include-dashboard=false {head}")
        if worker:
            second.run(f"{start} {WORKER} --address {HEAD}:6379 {worker}")
        output = first.run(f"RAY_AUTH_MODE=disabled python -c {shlex.quote(PLACE)}").stdout
    finally:
        for host in (first, second):
            host.run("ray stop --force", check=False)

    found = list(json.loads(output.partition("FOUND")[2].splitlines()[0]).values())
    assert [found[0], *sorted(found[1:])] == expected
