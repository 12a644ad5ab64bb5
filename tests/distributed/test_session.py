"""Runs the command with a private Ray, and watches its processes and connections."""

import contextlib
import ipaddress
import json
import os
import re
import socket
import subprocess
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import psutil
import pytest

from storyray import report
from storyray.data.sample import sample_stories
from storyray.endings.run import EndingRun
from tests.command import STORYRAY
from tests.faults.harness import survivors
from tests.local import ON_CPU, TINY, column, weights

pytestmark = pytest.mark.ray


SECRET = "hush-7c1e9b"


def train(data, out, *overrides):
    return ("train", "smoke", "--data", data, "--out", str(out), *TINY, *ON_CPU, *overrides)


def watch(process):
    """Returns every process that `process` starts, and every address that they bind or reach."""
    family, addresses, deadline = set(), set(), time.monotonic() + 240
    while process.poll() is None:
        assert time.monotonic() < deadline
        with contextlib.suppress(psutil.NoSuchProcess):
            family |= {process, *process.children(recursive=True)}
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                for link in member.net_connections():
                    addresses |= {end.ip for end in (link.laddr, link.raddr) if end}
        time.sleep(0.3)
    return family, addresses


@contextlib.contextmanager
def signed_uri(folder):
    """Serves the sample at a URI that holds a secret, as a bucket's signed link does."""
    stories = (json.dumps(story.sentences) for story in sample_stories(200))
    (folder / "stories.jsonl").write_text("\n".join(stories))

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/stories.jsonl?signature={SECRET}"
        server.shutdown()


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """Two trainers, so that torch's process group is in play. Any request to the web goes to a
    proxy on loopback, which never answers and only counts."""
    home, out = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("watched")
    with (
        socket.create_server(("127.0.0.1", 0)) as proxy,
        signed_uri(tmp_path_factory.mktemp("served")) as data,
    ):
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        env |= {
            "http_proxy": url,
            "https_proxy": url,
            "no_proxy": "127.0.0.1,localhost",
            "HOME": str(home),
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "HF_TOKEN": SECRET,
        }
        process = psutil.Popen(
            [*STORYRAY, *train(data, out, "resources.trainers.count=2")],
            env=env,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        family, addresses = watch(process)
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
    own_lines = (
        r"200 stories|Starting trainers|mle \d|discriminator \d|adversarial \d|Keeping|  .* -> "
        r"|A story as it was read|  context: |  ending: |\d.* endings are cut"
    )

    assert [line for line in watched.stderr.splitlines() if not re.match(own_lines, line)] == []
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
    update, expected = (weights(each) - weights(each, "mle") for each in (run, tiny))
    assert (update - expected).norm() < 0.02 * expected.norm()


def test_no_credential_reaches_the_run_or_its_logs(watched):
    report(watched.run.path, stories=4, temperatures=[])
    files = [file for file in watched.run.path.rglob("*") if file.is_file()]

    assert len(files) > 30
    assert [file for file in files if SECRET.encode() in file.read_bytes()] == []
    assert SECRET not in watched.stdout + watched.stderr
