"""Runs on S3, against moto on loopback."""

import uuid

import boto3
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper
from moto.server import ThreadedMotoServer

from storyray import StoryrayError, evaluate, generate, read_stories, report, storage
from storyray.runs import lock
from storyray.runs.checkpoints import Checkpoint, Checkpoints
from storyray.runs.endings import EndingRun
from storyray.storage import locate
from tests.cluster.hosts import AWS
from tests.local import TINY, column, train_locally, weights


@pytest.fixture(scope="module")
def client():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        address = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        for name, value in (AWS | {"AWS_ENDPOINT_URL": address, "no_proxy": "127.0.0.1"}).items():
            patch.setenv(name, value)
        patch.setattr(lock, "_BEAT_SECONDS", 0.25)
        yield boto3.client("s3", "us-east-1")
    storage._bucket.cache_clear()
    server.stop()


@pytest.fixture
def bucket(client):
    client.create_bucket(Bucket=(name := uuid.uuid4().hex))
    return f"s3://{name}"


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


def test_data_is_read_from_a_file_or_a_folder_in_a_bucket(bucket):
    (locate(bucket) / "data" / "é [1].csv").write_bytes(
        "\ufefftext\r\nZoë came. She left.\r\n".encode()
    )

    for data in (f"{bucket}/data", f"{bucket}/data/", f"{bucket}/data/é [1].csv"):
        assert [story.sentences for story in read_stories(data)] == [("Zoë came.", "She left.")]
    with pytest.raises(StoryrayError, match="no such file"):
        list(read_stories(f"{bucket}/missing.csv"))


def test_a_live_holder_keeps_a_bucket_folder_and_a_dead_one_does_not(bucket):
    folder = locate(f"{bucket}/run")
    with lock.locked(folder), pytest.raises(lock.InUse), lock.locked(folder):
        pass

    (folder / ".storyray.lock").write_bytes(b"a process that died")
    with lock.locked(folder):
        assert b"died" not in (folder / ".storyray.lock").read_bytes()


def test_a_folder_of_other_things_and_a_missing_bucket_are_refused(bucket):
    (locate(bucket) / "mine" / "notes.txt").write_bytes(b"mine")

    with pytest.raises(StoryrayError, match="not a run and is not empty"):
        train_locally(f"{bucket}/mine", *TINY)
    with pytest.raises(StoryrayError, match=r"Cannot (reach|write) s3://no-such-bucket/run"):
        train_locally("s3://no-such-bucket/run", *TINY)


def test_an_outage_is_not_taken_for_a_damaged_checkpoint(bucket, monkeypatch):
    def fail(*arguments, **options):
        raise OSError("503")

    checkpoints = Checkpoints(locate(bucket), ["mle"])
    checkpoints.save(Checkpoint("mle", 900, {}))
    monkeypatch.setattr(ArrowFSWrapper, "_open", fail)

    with pytest.raises(StoryrayError, match=r"Cannot reach .*mle-0000900"):
        checkpoints.latest("mle")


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
