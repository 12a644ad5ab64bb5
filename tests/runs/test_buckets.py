"""Storage behaves alike on a disk, on S3 (moto) and on GCS (a mock), with Arrow's real drivers."""

import signal
import threading
import uuid

import boto3
import pytest
import torch
from fsspec.implementations.arrow import ArrowFSWrapper
from moto.server import ThreadedMotoServer

from storyray import StoryrayError, evaluate, generate, read_stories, report, storage
from storyray.endings.run import EndingRun
from storyray.runs import lock
from storyray.runs.checkpoints import Checkpoint, Checkpoints
from storyray.runs.files import write_atomically
from storyray.storage import locate, size_of
from storyray.systems.recipes import load_settings
from storyray.tuning.store import SweepStore, Trial
from storyray.tuning.sweep import load_sweep
from tests import gcs
from tests.cluster.hosts import AWS
from tests.command import storyray
from tests.local import (
    ON_CPU,
    TINY,
    TINY_NARRATIVE,
    column,
    narrate_locally,
    train_locally,
    weights,
)

everywhere = pytest.mark.parametrize("bucket", ["disk", "s3", "gs"], indirect=True)


@pytest.fixture(scope="module")
def client():
    """Points both drivers at loopback, with nothing to make them look for credentials elsewhere."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch, gcs.serving() as emulator:
        address = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        local = dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), address)
        local |= {"STORAGE_EMULATOR_HOST": emulator, "no_proxy": "127.0.0.1"}
        assert emulator.startswith("http://127.0.0.1:")
        for name, value in (AWS | local).items():
            patch.setenv(name, value)
        for name in ("CLOUD_STORAGE_EMULATOR_ENDPOINT", "CLOUD_STORAGE_TESTBENCH_ENDPOINT"):
            patch.delenv(name, raising=False)
        patch.setattr(lock, "_BEAT_SECONDS", 0.25)
        yield boto3.client("s3", "us-east-1")
    storage._bucket.cache_clear()
    server.stop()


@pytest.fixture(params=["s3", "gs"])
def bucket(request, client, tmp_path):
    name = uuid.uuid4().hex
    if request.param == "s3":
        client.create_bucket(Bucket=name)
    return str(tmp_path) if request.param == "disk" else f"{request.param}://{name}"


@everywhere
def test_paths_behave_as_on_a_disk(bucket):
    folder, names = locate(f"{bucket}/a b"), [f"{number}.json" for number in range(6)]
    for name in (*names, "deep/er/é #1?.txt"):
        write_atomically(folder / name, name)
    write_atomically(locate(f"{bucket}/a bc/neighbour"), "")
    file, missing = folder / "deep" / "er" / "é #1?.txt", folder / "missing"

    assert sorted(each.name for each in folder.glob("*")) == [*names, "deep"]
    assert sorted(folder.glob("[0-1].json")) == [folder / "0.json", folder / "1.json"]
    assert sorted(each.name for each in folder.parent.glob("*")) == ["a b", "a bc"]
    assert [*missing.glob("*"), *file.glob("*")] == []
    assert [(each.exists(), each.is_file(), each.is_dir()) for each in (file, folder, missing)] == [
        (True, True, False),
        (True, False, True),
        (False, False, False),
    ]
    for content in (b"", bytes(range(256)) * 5000):
        write_atomically(file, content)
        assert (file.read_bytes(), size_of(file)) == (content, len(content))
    file.unlink()
    with pytest.raises(FileNotFoundError):
        file.read_bytes()


@everywhere
def test_a_folder_that_holds_only_a_subfolder_is_not_vacant(bucket):
    folder = locate(f"{bucket}/mine")
    assert lock.is_vacant(folder)

    write_atomically(folder / "photos" / "cat.jpg", "mine")

    assert not lock.is_vacant(folder)
    assert not lock.is_vacant(folder / "photos" / "cat.jpg")


@everywhere
def test_the_two_newest_checkpoints_are_kept(bucket):
    checkpoints = Checkpoints(locate(bucket) / "checkpoints", ["mle"])
    assert checkpoints.latest("mle") is None

    for step in (1, 2, 3):
        checkpoints.save(Checkpoint("mle", step, {"step": torch.tensor(step)}))

    assert checkpoints.latest("mle").tensors["step"] == 3
    assert len(list(checkpoints.folder.glob("*"))) == 2


@everywhere
def test_a_recipe_extends_one_in_the_folder_above(bucket):
    write_atomically(locate(bucket) / "base.yaml", "{extends: smoke, seed: 7}")
    write_atomically(locate(bucket) / "mine" / "a.yaml", "{extends: ../base.yaml, mle: {steps: 3}}")

    settings = load_settings(f"{bucket}/mine/a.yaml")

    assert (settings.seed, settings.mle.steps) == (7, 3)
    with pytest.raises(StoryrayError, match="There is no recipe"):
        load_settings(f"{bucket}/missing.yaml")


@everywhere
def test_a_sweeps_folder_keeps_its_stories_and_its_trials(bucket):
    write_atomically(locate(bucket) / "a.yaml", "{recipe: smoke, space: {seed: [1, 2]}}")
    sweep, store = load_sweep(f"{bucket}/a.yaml", TINY), SweepStore(locate(bucket) / "sweep")
    trials = [Trial(0, {"seed": 1}), Trial(1, {"seed": 2})]

    with store.open_for_training(sweep, "sample"):
        assert store.trials() == []
        for trial in trials:
            store.record(trial)
            write_atomically(store.run_of(trial.number) / "0.json", "not a trial")

    assert store.trials() == trials
    assert len(list(read_stories(store.stories.path))) == 200


def test_ctrl_c_during_an_upload_leaves_a_whole_file(bucket, monkeypatch):
    def interrupted(*arguments, open_=ArrowFSWrapper._open, **options):
        stream = open_(*arguments, **options)
        monkeypatch.undo()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return stream

    file = locate(bucket) / "results.json"
    file.write_bytes(b"old")
    monkeypatch.setattr(ArrowFSWrapper, "_open", interrupted)
    handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        file.write_bytes(b"new")
    signal.signal(signal.SIGUSR1, handler)

    assert file.read_bytes() in (b"old", b"new")


def test_a_file_that_is_being_rewritten_on_gcs_is_read_as_a_lock_must_be(client):
    (file := locate("gs://bucket/busy")).write_bytes(b"held")

    assert file.read_bytes() == b"held"


@pytest.mark.slow
def test_a_narrative_run_in_a_bucket_resumes_to_the_same_actor(bucket, tiny_narrative_run):
    def die(progress):
        if (progress.phase, progress.step) == ("ddpg", 3):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        narrate_locally(
            f"{bucket}/run", *TINY_NARRATIVE, "logging.checkpoint_seconds=0", report=die
        )
    run = narrate_locally(f"{bucket}/run", *TINY_NARRATIVE)

    assert run.model_file("ddpg").read_bytes() == tiny_narrative_run.model_file("ddpg").read_bytes()


@pytest.mark.ray
@pytest.mark.slow
def test_a_sweep_runs_on_ray_into_a_bucket(bucket, tiny):
    sweep, out = locate(bucket) / "sweep.yaml", locate(bucket) / "out"
    write_atomically(sweep, "{recipe: smoke, space: {adversarial.rollouts: [2]}}")
    options = ("--data", "sample", "--out", out, *TINY, *ON_CPU, "adversarial.keep=last")

    storyray("tune", sweep, *options, "--from", tiny.path)

    assert [trial.status for trial in SweepStore(out).trials()] == ["finished"]
    assert load_settings(str(out / "best.yaml")).adversarial.rollouts == 2


def test_a_run_in_a_bucket_resumes_to_the_same_weights_and_is_read_there(bucket, tiny):
    def die(progress):
        if (progress.phase, progress.step) == ("adversarial", 3):
            raise KeyboardInterrupt

    out = f"{bucket}/my runs/a #1/"
    with pytest.raises(KeyboardInterrupt):
        train_locally(out, *TINY, "logging.checkpoint_seconds=0", report=die, source=tiny)
    run = train_locally(out, *TINY)

    assert weights(run).equal(weights(tiny))
    assert column(run, "adversarial", "reward") == column(tiny, "adversarial", "reward")
    assert len((run.path / "checkpoints").glob("*")) == 2
    assert len((run.path / "tensorboard").glob("events.out.*")) == 1
    assert list(generate(out, "Hi.")) == list(generate(tiny.path, "Hi."))
    assert evaluate(out, temperatures=[])["verdict"][:20].encode() in report(out).read_bytes()


@everywhere
def test_data_is_read_from_a_file_or_a_folder_in_a_bucket(bucket):
    text = "\ufefftext\r\nZoë came. She left.\r\n"
    write_atomically(locate(bucket) / "data" / "é [1].csv", text)

    for data in (f"{bucket}/data", f"{bucket}/data/", f"{bucket}/data/é [1].csv"):
        assert [story.sentences for story in read_stories(data)] == [("Zoë came.", "She left.")]
    with pytest.raises(StoryrayError, match="no such file"):
        list(read_stories(f"{bucket}/missing.csv"))


@everywhere
def test_a_live_holder_keeps_a_bucket_folder_and_a_dead_one_does_not(bucket):
    folder = locate(f"{bucket}/run")
    write_atomically(folder / ".storyray.lock", "a process that died")

    with lock.locked(folder), pytest.raises(lock.InUse), lock.locked(folder):
        pass


def test_a_folder_of_other_things_and_a_missing_bucket_are_refused(bucket):
    (locate(bucket) / "mine" / "notes.txt").write_bytes(b"mine")

    with pytest.raises(StoryrayError, match="not a run and is not empty"):
        train_locally(f"{bucket}/mine", *TINY)
    missing = f"{bucket[:2]}://no-such-bucket/run"
    with pytest.raises(StoryrayError, match=f"Cannot (reach|write) {missing}"):
        train_locally(missing, *TINY)


def test_an_outage_is_not_taken_for_a_damaged_checkpoint(bucket, monkeypatch):
    def fail(*arguments, **options):
        raise OSError("503")

    checkpoints = Checkpoints(locate(bucket), ["mle"])
    checkpoints.save(Checkpoint("mle", 900, {}))
    monkeypatch.setattr(ArrowFSWrapper, "_open", fail)

    with pytest.raises(StoryrayError, match=r"Cannot reach .*mle-0000900"):
        checkpoints.latest("mle")


@pytest.mark.slow
def test_an_outage_in_a_checkpoint_is_named_and_leaves_the_last_one(bucket, tiny, monkeypatch):
    def fail(self, path, *arguments, **options):
        if "adversarial-0000003" in path:
            raise OSError("503")
        return upload(self, path, *arguments, **options)

    upload, out = ArrowFSWrapper.pipe_file, f"{bucket}/run"
    with monkeypatch.context() as patch:
        patch.setattr(ArrowFSWrapper, "pipe_file", fail)
        with pytest.raises(StoryrayError, match=r"Cannot reach .*adversarial-0000003.*503"):
            train_locally(out, *TINY, "logging.checkpoint_seconds=0", source=tiny)

    assert EndingRun.open(out).checkpoints.latest("adversarial").step == 2
    assert weights(train_locally(out, *TINY)).equal(weights(tiny))


def test_a_password_in_a_uri_that_cannot_be_parsed_is_not_shown(client):
    with pytest.raises(StoryrayError) as refusal:
        list(read_stories("s3://me:hush hush@bucket/stories.csv"))
    assert "hush" not in str(refusal.value)
