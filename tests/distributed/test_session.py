"""The command with a Ray of its own, watched from outside."""

import contextlib
import ipaddress
import os
import re
import signal
import socket
import subprocess
import time
from types import SimpleNamespace

import psutil
import pytest
import torch

from storyray.distributed.placement import ROLES
from storyray.runs.endings import EndingRun
from tests.command import STORYRAY, storyray
from tests.local import ON_CPU, TINY, column, train_locally, weights

pytestmark = pytest.mark.ray


def train(out, *overrides):
    return ("train", "smoke", "--data", "sample", "--out", str(out), *TINY, *ON_CPU, *overrides)


def watch(process, until):
    """Every process that it starts, and every address that those bind or reach."""
    family, addresses, deadline = set(), set(), time.monotonic() + 240
    while process.poll() is None and not until():
        assert time.monotonic() < deadline
        with contextlib.suppress(psutil.NoSuchProcess):
            family |= {process, *process.children(recursive=True)}
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                for link in member.net_connections():
                    addresses |= {end.ip for end in (link.laddr, link.raddr) if end}
        time.sleep(0.3)
    return family, addresses


def heed_ctrl_c():
    """A shell's background job, as these tests may be, passes on that SIGINT is to be ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def survivors(family):
    def alive(member):
        with contextlib.suppress(psutil.NoSuchProcess):
            return member.is_running() and member.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while (left := list(filter(alive, family))) and time.monotonic() < deadline:
        time.sleep(0.2)
    return left


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """Two trainers, so that torch's process group is in play. Any request to the web goes to a
    proxy on loopback, which never answers and only counts."""
    home, out = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("watched")
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        env |= {
            "http_proxy": url,
            "https_proxy": url,
            "no_proxy": "127.0.0.1,localhost",
            "HOME": str(home),
        }
        process = psutil.Popen(
            [*STORYRAY, *train(out, "resources.trainers.count=2")],
            env=env,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        family, addresses = watch(process, until=lambda: False)
        stdout, stderr = process.communicate()
        assert process.returncode == 0, stderr
        proxy.setblocking(False)
        requests = []
        with contextlib.suppress(BlockingIOError):
            requests.append(proxy.accept()[0].recv(200))
    return SimpleNamespace(
        run=EndingRun.open(out),
        home=home,
        family=family,
        addresses=addresses,
        requests=requests,
        stdout=stdout,
        stderr=stderr,
    )


def test_its_own_ray_reaches_nothing_and_listens_only_on_loopback(watched):
    addresses = [ipaddress.ip_address(text.removeprefix("::ffff:")) for text in watched.addresses]

    assert len(watched.family) > 8
    assert addresses
    assert [address for address in addresses if not address.is_loopback] == []
    assert watched.requests == []


def test_it_leaves_no_process_and_nothing_in_the_users_home(watched):
    assert survivors(watched.family) == []
    assert list(watched.home.iterdir()) == []


def test_rays_noise_goes_to_files_and_results_to_standard_output(watched):
    ours = r"200 stories|Starting trainers|mle \d|discriminator \d|adversarial \d|Keeping|  .* -> "

    assert [line for line in watched.stderr.splitlines() if not re.match(ours, line)] == []
    assert "test perplexity" in watched.stdout
    assert list(watched.run.path.glob("logs/session_*/raylet.out"))


def test_two_trainers_make_the_updates_that_one_makes(watched, tiny):
    """Batches are odd, so the shares are unequal. The two also share one sampler and one scorer."""
    run = watched.run

    for phase, name in [
        ("mle", "loss"),
        ("mle", "gradient_norm"),  # which Adam would hide if it were off by a factor
        ("discriminator", "discriminator_loss"),
        ("adversarial", "reward"),
        ("adversarial", "gradient_norm"),
        ("adversarial", "validation/perplexity"),
    ]:
        assert column(run, phase, name) == pytest.approx(column(tiny, phase, name), rel=1e-3)
    ours, theirs = (weights(each) - weights(each, "mle") for each in (run, tiny))
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_a_run_that_is_interrupted_and_then_killed_ends_with_the_unbroken_weights(tmp_path, tiny):
    threads = (f"resources.{role}.threads={torch.get_num_threads()}" for role in ROLES)
    overrides = ("adversarial.steps=20", "logging.checkpoint_seconds=0", *threads)
    command, run = (
        (*train(tmp_path / "a", *overrides), "--from", str(tiny.path)),
        EndingRun.at(tmp_path / "a"),
    )

    def stop_soon(how):
        goal = len(column(run, "adversarial", "step")) + 3
        process = psutil.Popen(
            [*STORYRAY, *command], text=True, stderr=subprocess.PIPE, preexec_fn=heed_ctrl_c
        )
        family, _ = watch(process, until=lambda: len(column(run, "adversarial", "step")) >= goal)
        process.send_signal(how)
        return process, family

    process, family = stop_soon(signal.SIGINT)
    assert process.communicate()[1].endswith("resumes from the last checkpoint.\n")
    assert survivors(family) == []

    process, family = stop_soon(signal.SIGKILL)
    for member in family:  # as if the machine had lost power
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.communicate()
    assert run.unfinished_phases() == ["adversarial"]

    assert re.search(r"Resuming from adversarial step [1-9]", storyray(*command).stderr)
    unbroken = train_locally(tmp_path / "b", *TINY, *overrides, source=tiny)
    assert torch.equal(weights(run), weights(unbroken))
