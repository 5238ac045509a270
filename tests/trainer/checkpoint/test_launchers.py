"""Signals sent to real launchers, as a terminal, a scheduler or `kill` sends them."""

import os
import signal
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from myelin.trainer.reporting.records import read_metrics
from tests.support.ranks import free_port
from tests.support.runs import TWELVE_STEPS, saved_steps, status

pytestmark = pytest.mark.slow

ENDLESS = [*TWELVE_STEPS, "train.steps=1000000", "checkpoint.every=1000000", "run.dir=run"]


@contextmanager
def training(launcher):
    """Yields the launcher and its ranks once they make steps."""
    if launcher == "torchrun":
        words = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        words += [f"--master-port={free_port()}", "--shutdown-timeout=300", "-m", "myelin.trainer"]
    else:
        words = ["myelin.trainer", "cluster.ranks_per_node=2"]
    with Path("output").open("w") as output:
        command = [sys.executable, "-m", *words, *ENDLESS]
        parent = psutil.Popen(command, stdout=output, stderr=output, start_new_session=True)
    ranks = []
    try:
        wait_until(lambda: len(read_metrics(Path("run"))) > 2 or parent.poll() is not None)
        ranks = parent.children()
        assert len(ranks) == 2, Path("output").read_text()
        yield parent, ranks
    finally:
        for process in [parent, *ranks]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, Path("output").read_text()
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("launcher", "number", "reason"),
    [
        ("torchrun", signal.SIGINT, "SIGINT"),
        ("torchrun", signal.SIGUSR1, "launcher gone"),
        ("myelin", signal.SIGINT, "SIGINT"),
    ],
)
def test_a_signal_to_the_launchers_process_group_saves(launcher, number, reason):
    with training(launcher) as (parent, _):
        os.killpg(parent.pid, number)
        code = parent.wait(300)
        wait_until(lambda: status("run")["state"] != "running")
    assert (status("run")["state"], status("run")["reason"]) == ("stopped", reason)
    assert saved_steps("run") == [status("run")["step"]]
    assert launcher == "torchrun" or code == 0


def test_a_killed_rank_ends_the_job_and_is_named():
    with training("myelin") as (parent, ranks):
        next(rank for rank in ranks if rank.environ()["RANK"] == "1").kill()
        assert parent.wait(300) == 128 + signal.SIGKILL
        assert not any(rank.is_running() for rank in ranks)
    assert "rank 1 was killed by SIGKILL" in Path("output").read_text()
