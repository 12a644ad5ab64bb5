"""The manual's way from a laptop to a cluster. The tests share one cluster, and run in order."""

import json
import re

import pytest

from storyray.data.sample import sample_stories
from tests.cluster.hosts import AWS, HOME, fill_in, wait_for
from tests.local import TINY, TINY_NARRATIVE

pytestmark = pytest.mark.cluster

SUBMIT = "cd work && ray job submit --address http://127.0.0.1:8265 --working-dir ."
JOB = "ray job {} --address http://127.0.0.1:8265 {}"
# The hosts share two real cores, whatever Ray counts.
LIGHT = (*TINY, *(f"resources.{role}.threads=1" for role in ("trainers", "samplers", "scorers")))


def submit(arguments, *settings, options=""):
    words = " ".join(f"'{each}'" for each in settings)
    return f"{SUBMIT} {options} -- python -m storyray {arguments} {words}"


def stored(laptop, key):
    """Returns the text of an object in the bucket, or an empty string if there is none."""
    code = f"import pyarrow.fs as f; s, p = f.FileSystem.from_uri('s3://bucket/{key}'); "
    done = laptop.run(f'python -c "{code}print(s.open_input_file(p).read().decode())"', check=False)
    return "" if done.returncode else done.stdout


def wait_for_step(laptop, key, phase, step):
    def rows():
        return map(json.loads, stored(laptop, f"{key}/metrics.jsonl").split("\n")[:-2])

    wait_for(lambda: any(r["phase"] == phase and r["step"] >= step for r in rows()), 300, pause=2)


def watch(hosts, job, names=("head", "worker")):
    """A job's logs once it has succeeded, and the actors that each host ran meanwhile."""
    seen = {name: set() for name in names}
    following = hosts("laptop").start(JOB.format("logs --follow", job) + " >logs 2>&1")

    def has_ended():
        for name, found in seen.items():
            found |= set(re.findall(r"ray::(\w+)", hosts(name).processes()))
        return following.poll() is not None

    try:
        wait_for(has_ended, 400, pause=1)
    finally:
        print(logs := (hosts("laptop").home / "logs").read_text())
    assert f"Job '{job}' succeeded" in logs
    return logs, seen


@pytest.fixture(scope="module")
def laptop(hosts):
    """The laptop after `ray up`, with the tunnel open, its own CSV and an edit to the code."""
    laptop, head, worker = map(hosts, ("laptop", "head", "worker"))
    work = laptop.home / "work"
    laptop.run("ssh-keygen -q -t ed25519 -N '' -f key")
    for host in (head, worker):
        host.serve_ssh((laptop.home / "key.pub").read_text())
    fill_in(
        work / "cluster" / "ssh.yaml",
        HEAD_IP=head.address,
        WORKER_IP=worker.address,
        SSH_USER="root",
        SSH_KEY_FILE=f"{HOME}/key",
    )
    laptop.run("cd work && ray up --yes cluster/ssh.yaml")
    laptop.start("cd work && ray dashboard cluster/ssh.yaml")

    laptop.python("import boto3; boto3.resource('s3', 'us-east-1').create_bucket(Bucket='bucket')")
    rows = (" ".join(story.sentences) for story in sample_stories(200))
    (work / "my stories.csv").write_text("\n".join(["text", *rows]))
    (work / ".env").write_text("KEY=secret")
    code = work / "storyray" / "__init__.py"
    code.write_text(re.sub(r'__version__ = ".*"', '__version__ = "edited"', code.read_text()))

    wait_for(lambda: head.run("ray status", check=False).stdout.count("/4.0 CPU"), pause=3)
    return laptop


@pytest.mark.ci
def test_a_job_trains_the_laptops_code_on_both_hosts_into_s3_for_the_laptop_to_read(laptop, hosts):
    arguments = "train smoke --data 'my stories.csv' --out s3://bucket/runs/a"
    roles = ("resources.trainers.count=2", "resources.trainers.cpus=1", "resources.samplers.cpus=1")
    laptop.run(submit(arguments, *LIGHT, *roles, options="--no-wait --submission-id a"))
    logs, seen = watch(hosts, "a")

    roles = {
        host: found & {"RayTrainWorker", "SamplerActor", "ScorerActor"}
        for host, found in seen.items()
    }
    assert len(roles["head"] | roles["worker"]) == 3
    assert all(roles.values())
    assert re.search(r"^adversarial 4/4, .* reward", logs, re.MULTILINE)
    assert not re.search(r"\x1b\[\d*[A-K]|pid=|Traceback", logs)
    assert json.loads(stored(laptop, "runs/a/run.json"))["versions"]["storyray"] == "edited"
    assert AWS["AWS_SECRET_ACCESS_KEY"] not in logs + stored(laptop, "runs/a/logs/driver.log")
    uploaded = hosts("head").run(
        "ls -A /tmp/ray/session_latest/runtime_resources/working_dir_files/*"
    )
    assert {"storyray", ".env"} & set(uploaded.stdout.split()) == {"storyray"}

    generated = laptop.run("cd work && python -m storyray generate s3://bucket/runs/a Hi. --json")
    assert json.loads(generated.stdout)["endings"][0]["text"]


@pytest.mark.ci
def test_a_client_with_no_token_is_refused_and_the_dashboard_needs_the_tunnel(laptop, hosts):
    stranger = laptop.run("mkdir other && HOME=~/other " + JOB.format("list", ""), check=False)
    assert stranger.returncode
    assert "auth" in stranger.stdout.lower()

    ask = "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8265)"
    ask += "; c.request('GET', '/api/jobs/')"
    assert laptop.python(f"{ask}; print(c.getresponse().status)").strip() == "401"
    assert laptop.run(f": </dev/tcp/{hosts('head').address}/8265", check=False).returncode


def test_the_laptop_evaluates_and_reports_from_s3(laptop):
    evaluation = laptop.run(
        "cd work && python -m storyray evaluate s3://bucket/runs/a --json 2>/dev/null"
    )
    laptop.run("cd work && python -m storyray report s3://bucket/runs/a --out ../a.html")

    assert json.loads(evaluation.stdout)["verdict"][:20] in (laptop.home / "a.html").read_text()


def test_the_doctor_passes_every_node_and_names_storage_that_is_not_shared(laptop, hosts):
    logs = laptop.run(submit("doctor --storage s3://bucket")).stdout
    for host in ("head", "worker"):
        for check in ("versions", "cuda", "rollout", "storage", "all-reduce"):
            assert re.search(rf"{hosts(host).address} +{check} +ok", logs)
    assert logs.count("storyray edited") == 2

    failed = laptop.run(submit("doctor --storage /tmp"), check=False)
    assert failed.returncode
    assert re.search(rf"{hosts('worker').address} +storage +FAILED +It cannot see", failed.stdout)


@pytest.mark.parametrize(
    ("command", "out", "message"),
    [("train", "runs/b", "Ray throws away"), ("tune", "/tmp/b", "10.77.0.3 cannot see /tmp/b")],
)
def test_an_out_that_would_be_lost_or_unseen_fails_the_job_at_once(
    laptop, hosts, command, out, message
):
    done = laptop.run(submit(f"{command} smoke --data sample --out {out}"), check=False)

    assert done.returncode
    assert re.search(f"{message}.*Give --out as s3://", done.stdout)
    assert hosts("head").run("test -e /tmp/b", check=False).returncode


def test_a_sweep_runs_trials_on_both_hosts(laptop, hosts):
    arguments = "tune smoke --data 'my stories.csv' --out s3://bucket/sweep"
    laptop.run(submit(arguments, *LIGHT, options="--no-wait --submission-id sweep"))
    logs, seen = watch(hosts, "sweep")

    assert "ImplicitFunc" in seen["head"] & seen["worker"]
    assert "4 trials to run, 4 at a time" in logs
    assert len(re.findall(r"(?:finished|stopped)$", logs, re.MULTILINE)) == 4
    assert (
        "rollouts="
        in laptop.run("cd work && python -m storyray settings s3://bucket/sweep/best.yaml").stdout
    )


def test_the_narrative_agent_has_a_runner_on_the_other_host(laptop, hosts):
    arguments = "train narrative --data sample --out s3://bucket/runs/n"
    laptop.run(
        submit(
            arguments, *TINY_NARRATIVE, "resources.runners=3", options="--no-wait --submission-id n"
        )
    )

    assert "DDPGEnvRunner" in watch(hosts, "n")[1]["worker"]
    narrated = laptop.run("cd work && python -m storyray narrate s3://bucket/runs/n --json")
    assert len(json.loads(narrated.stdout)["events"]) > 1


def test_a_stopped_job_resumes_and_finishes_though_the_worker_host_is_killed(laptop, hosts):
    arguments = (
        "train smoke --data 'my stories.csv' --out s3://bucket/runs/c --from s3://bucket/runs/a"
    )
    settings = (*LIGHT, "adversarial.steps=80", "adversarial.check_every=40")
    laptop.run(submit(arguments, *settings, options="--no-wait --submission-id c"))
    wait_for_step(laptop, "runs/c", "adversarial", 5)
    laptop.run(JOB.format("stop", "c"))
    assert "adversarial" not in stored(laptop, "runs/c/results.json")

    settings = (*settings, "adversarial.steps=240")
    laptop.run(submit(arguments, *settings, options="--no-wait --submission-id d"))
    wait_for_step(laptop, "runs/c", "adversarial", 100)
    assert re.search(r"ray::(RayTrainWorker|SamplerActor|ScorerActor)", hosts("worker").processes())
    hosts("worker").kill()
    logs, _ = watch(hosts, "d", ["head"])

    assert re.search(r"Resuming from adversarial step [1-9].*has lost a node", logs, re.DOTALL)
    rows = map(json.loads, stored(laptop, "runs/c/metrics.jsonl").split("\n")[:-2])
    assert [row["step"] for row in rows if row["phase"] == "adversarial"] == list(range(241))
    assert "1 of 2 machines are up" in laptop.run(submit("doctor"), check=False).stdout
