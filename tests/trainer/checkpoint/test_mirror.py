"""The S3 mirror, against moto's S3 server on loopback."""

import shutil
import socket
import uuid
from pathlib import Path

import boto3
import pytest
from botocore.exceptions import ConnectionClosedError, ReadTimeoutError
from moto.server import ThreadedMotoServer

from myelin.trainer.checkpoint.mirror import Mirror
from myelin.trainer.checkpoint.reader import open_checkpoint
from tests.support.aws import offline_aws
from tests.support.runs import assert_identical, contents, losses, saved_steps, state, train

PREFIX = "runs/café 1"


@pytest.fixture(scope="module")
def s3_port():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]


@pytest.fixture
def bucket(s3_port, monkeypatch):
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    for name, value in offline_aws(s3_port).items():
        monkeypatch.setenv(name, value)
    return boto3.Session().resource("s3").create_bucket(Bucket=uuid.uuid4().hex)


@pytest.fixture
def mirror(bucket):
    return f"checkpoint.mirror=s3://{bucket.name}/{PREFIX}/"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A whole run with no mirror. It holds steps 4, 8 and 12."""
    folder = tmp_path_factory.mktemp("plain")
    train(folder)
    return folder


def stored(bucket):
    folder = f"{PREFIX}/checkpoints/"
    entries = bucket.objects.filter(Prefix=folder)
    return {Path(entry.key.removeprefix(folder)): entry.get()["Body"].read() for entry in entries}


def whole_steps(bucket):
    names = [path.parent.name for path in stored(bucket) if path.name == "manifest.json"]
    return sorted(int(name.removeprefix("step-")) for name in names)


def mirror_of(folder, bucket, keep=3):
    checkpoint = open_checkpoint(folder)
    config = checkpoint.config
    config.run.dir, config.checkpoint.keep = str(folder), keep
    config.checkpoint.mirror = f"s3://{bucket.name}/{PREFIX}"
    return Mirror(config, checkpoint.manifest.data_fingerprint)


def upload(plain, steps, bucket, keep=3):
    """As a run would that saved these steps."""
    for step in steps:
        shutil.copytree(plain / f"checkpoints/step-{step}", f"source/checkpoints/step-{step}")
        assert mirror_of(Path("source"), bucket, keep).try_update()


def test_a_run_goes_on_from_s3_alone(bucket, mirror, plain):
    train("first", mirror, "train.stop_at=8", "checkpoint.keep=1", "checkpoint.keep_every=4")
    assert whole_steps(bucket) == [4, 8]
    assert stored(bucket) == contents("first/checkpoints")

    train("second", mirror)
    assert losses("second") == losses(plain)[8:]
    assert_identical(state("second"), state(plain))
    assert whole_steps(bucket) == [4, 8, 12]


def test_the_mirror_holds_what_an_export_needs(bucket, plain):
    run = shutil.copytree(plain, Path("run"))
    (run / "tokenizer").mkdir()
    (run / "tokenizer/chat_template.jinja").write_text("{{ messages }}")
    assert mirror_of(run, bucket).try_update()
    for name in ("model.json", "tokenizer/chat_template.jinja"):
        assert bucket.Object(f"{PREFIX}/{name}").get()["Body"].read() == (run / name).read_bytes()


def test_ranks_share_the_download_and_pass_over_a_damaged_copy(bucket, mirror, plain):
    upload(plain, [4, 8], bucket)
    bucket.put_object(Key=f"{PREFIX}/checkpoints/step-8/__0_0.distcp", Body=b"damaged")
    output = train("run", mirror, ranks=2)
    assert "step-8 is damaged" in output
    assert dict(losses("run")) == pytest.approx(dict(losses(plain)[4:]), rel=1e-5)
    assert stored(bucket)[Path("step-8/__0_0.distcp")] != b"damaged"


@pytest.mark.parametrize(
    "error",
    [
        ConnectionResetError(),
        ConnectionClosedError(endpoint_url=""),
        ReadTimeoutError(endpoint_url=""),
    ],
)
def test_a_broken_upload_is_not_fetched_and_costs_no_older_checkpoint(bucket, plain, error):
    upload(plain, [4], bucket, keep=1)
    shutil.copytree(plain / "checkpoints/step-8", "source/checkpoints/step-8")
    mirror = mirror_of(Path("source"), bucket, keep=1)

    def cut(params, **_):
        if params["Key"].endswith("index.jsonl"):
            raise error

    mirror.client.meta.events.register("provide-client-params.s3.PutObject", cut)
    assert not mirror.try_update()
    assert whole_steps(bucket) == [4]

    fresh = mirror_of(Path("source"), bucket, keep=1)
    assert fresh.try_update()
    assert {path.parent.name for path in stored(bucket)} == {"step-8"}


def test_an_upload_outlasts_the_pruning_of_its_checkpoint(bucket, plain):
    shutil.copytree(plain / "checkpoints/step-4", "source/checkpoints/step-4")
    mirror, expected = mirror_of(Path("source"), bucket), contents("source/checkpoints")
    transfer = mirror._transfer

    def pruned_first(*given, **named):
        shutil.rmtree("source/checkpoints/step-4", ignore_errors=True)
        transfer(*given, **named)

    mirror._transfer = pruned_first
    assert mirror.try_update()
    assert stored(bucket) == expected
    assert not any(Path("source/checkpoints").iterdir())


def test_a_run_that_went_back_is_not_fetched_forward_again(bucket, mirror, plain):
    upload(plain, [4, 8, 12], bucket)
    train("run", mirror, "train.skip=6-6", "train.stop_at=7")
    assert whole_steps(bucket) == [4, 7]
    assert Path("step-12/__0_0.distcp") in stored(bucket)


def test_another_runs_mirror_is_refused_and_left_alone(bucket, mirror, plain):
    upload(plain, [4], bucket)
    before = stored(bucket)
    assert "holds another run: seed was 0, and is now 1" in train("run", mirror, "seed=1", code=2)
    assert stored(bucket) == before
    assert saved_steps("run") == []


def test_a_missing_bucket_is_refused_before_training(bucket):
    output = train("run", "checkpoint.mirror=s3://no-such-bucket/run", code=2)
    assert "checkpoint.mirror=s3://no-such-bucket/run cannot be used" in output
    assert "loss" not in output


def test_a_job_that_could_not_fetch_leaves_newer_checkpoints_alone(bucket, plain):
    upload(plain, [4, 8, 12], bucket)
    shutil.copytree(plain / "checkpoints/step-4", "behind/checkpoints/step-4")
    assert not mirror_of(Path("behind"), bucket, 3).try_update()
    assert whole_steps(bucket) == [4, 8, 12]


def test_an_outage_loses_nothing(bucket, mirror, plain, closed_port):
    outage = offline_aws(closed_port)
    assert "cannot be used" in train("run", mirror, env=outage, code=2)  # rather than start afresh

    shutil.copytree(plain / "checkpoints/step-8", "run/checkpoints/step-8")
    assert "lacks its last checkpoint" in train("run", mirror, env=outage, code=2)
    assert_identical(state("run"), state(plain))

    train("run", mirror)
    assert whole_steps(bucket) == [12]
