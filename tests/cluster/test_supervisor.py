"""What the batch process decides. Slurm and the nodes are doubles here."""

import json
import signal
from pathlib import Path

import pytest

from myelin.common.errors import UserError
from myelin.scripts.cluster import node, slurm, supervisor
from myelin.scripts.cluster.attempt import Attempt
from myelin.scripts.cluster.supervisor import after_check, after_training
from myelin.trainer.settings.compose import compose

NODES = ["node9", "node10"]


def begun(number=0):
    attempt = Attempt(Path("job"), number)
    attempt.begin(0)
    return attempt


def report(attempt, codes):
    for name, code in zip(NODES, codes, strict=True):
        if code is not None:
            finding = {"node": name, "status": "fault" if code else "ok", "detail": "no EFA"}
            attempt.check_file(name).parent.mkdir(exist_ok=True)
            attempt.check_file(name).write_text(json.dumps({"code": code, "findings": [finding]}))


def end(attempt, state, reason=""):
    attempt.status_file.write_text(json.dumps({"state": state, "reason": reason, "step": 7}))


@pytest.mark.parametrize(
    ("codes", "without"),
    [
        ((0, 0), None),
        ((0, 1), ["node10"]),
        ((3, None), ["node10"]),  # it hung, or cannot reach the run folder
        ((-11, 3), ["node9"]),
        ((3, 3), []),
        ((1, 1), []),
    ],
)
def test_only_a_node_at_fault_is_left_out(codes, without):
    attempt = begun(1)
    report(attempt, codes)
    restart = after_check(attempt, NODES)
    assert (restart and restart.without) == without


def test_a_cluster_without_efa_is_refused_at_once():
    attempt = begun()
    report(attempt, (1, 1))
    with pytest.raises(UserError, match="fault on node10: no EFA"):
        after_check(attempt, NODES)


@pytest.mark.parametrize(
    ("state", "reason", "restarts"),
    [
        ("finished", "", False),
        ("stopped", "train.stop_at", False),
        ("stopped", "train.max_minutes", False),
        ("stopped", "stop file", False),
        ("stopped", "MYELIN_STOP_FILE", True),
        ("stopped", "SIGTERM", True),
        ("crashed", "rank 3 hung", True),
        ("running", "", True),
    ],
)
def test_a_job_goes_on_unless_it_is_done_or_its_user_stopped_it(state, reason, restarts):
    attempt = begun()
    end(attempt, state, reason)
    assert bool(after_training(attempt, NODES, saves=True)) == restarts


def test_a_run_that_never_saves_is_not_started_over():
    attempt = begun()
    end(attempt, "stopped", "MYELIN_STOP_FILE")
    with pytest.raises(UserError, match="saved nothing"):
        after_training(attempt, NODES, saves=False)


class Cluster:
    """Starts the batch process again and again, as Slurm would."""

    def __init__(self, monkeypatch):
        self.monkeypatch, self.starts, self.requeues, self.commands = monkeypatch, 0, 0, []
        self.is_running, self.train, self.hangs = True, lambda attempt: None, False
        monkeypatch.setenv("SLURM_JOB_ID", "1")
        monkeypatch.setenv("SLURMD_NODENAME", NODES[0])
        monkeypatch.setattr(slurm, "nodes", lambda: NODES)
        monkeypatch.setattr(slurm, "is_running", lambda: self.is_running)
        monkeypatch.setattr(slurm, "requeue", self.requeue)
        monkeypatch.setattr(supervisor.subprocess, "Popen", self.srun)

    def start(self, *overrides):
        self.monkeypatch.setenv("SLURM_RESTART_COUNT", str(self.starts))
        self.starts += 1
        supervisor.supervise(compose(["run.dir=run", "cluster.restarts=2", *overrides]))

    def requeue(self, without):
        self.requeues += 1

    def srun(self, command, **_):
        self.commands.append(command)
        role, folder, number = command[-3:]
        attempt = Attempt(Path(folder), int(number))
        report(attempt, (0, 0)) if role == "check" else self.train(attempt)
        return self

    def poll(self):
        return None if self.hangs and "train" in self.commands[-1] else 0


@pytest.fixture
def cluster(monkeypatch):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)}
    yield Cluster(monkeypatch)
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_restarts_are_counted_from_the_last_new_checkpoint(cluster):
    cluster.start()
    cluster.start()
    cluster.train = lambda _: Path("run/checkpoints/step-5").mkdir(parents=True, exist_ok=True)
    for _ in range(3):
        cluster.start()
    with pytest.raises(UserError, match="Giving up"):
        cluster.start()
    assert cluster.requeues == 5

    cluster.start()  # by hand, after a repair
    assert cluster.requeues == 6


def test_slurms_own_requeues_are_bounded_too(cluster):
    cluster.is_running = False
    for _ in range(3):
        cluster.start()
    with pytest.raises(UserError, match="Giving up"):
        cluster.start()
    assert (cluster.requeues, len(cluster.commands)) == (0, 6)


def test_an_older_job_of_the_same_id_does_not_count(cluster):
    cluster.train = lambda attempt: end(attempt, "mistake", "an old mistake")
    with pytest.raises(UserError, match="an old mistake"):
        cluster.start()
    cluster.starts, cluster.train = 0, lambda _: None
    cluster.start()
    assert cluster.requeues == 1


def test_a_job_that_is_slow_to_stop_requeues_before_its_limit(cluster):
    cluster.train, cluster.hangs = lambda _: signal.raise_signal(signal.SIGUSR1), True
    cluster.start("cluster.notice=1")
    assert Path("run/logs/job-1/attempt-0/stop").exists()
    assert cluster.requeues == 1


def test_hyperpod_resumes_the_training_step(cluster, monkeypatch):
    cluster.start()
    monkeypatch.setattr(supervisor, "HYPERPOD", Path.cwd())
    cluster.start()
    assert ["--auto-resume=1" in command for command in cluster.commands] == [0, 0, 0, 1]


def test_ranks_follow_slurms_current_order_of_nodes(monkeypatch):
    monkeypatch.setenv("RANK", "5")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "chosen")
    monkeypatch.setattr(slurm, "nodes", lambda: NODES)
    monkeypatch.setattr(slurm, "address", {"node9": "127.0.0.1"}.get)
    placed = node.placement("node10", 1234)
    assert (placed["RANK"], placed["WORLD_SIZE"], placed["MASTER_ADDR"]) == ("1", "2", "127.0.0.1")
    assert placed["GLOO_SOCKET_IFNAME"].startswith("lo")
    assert placed["NCCL_SOCKET_IFNAME"] == "chosen"


def test_a_busy_controller_is_asked_again(monkeypatch):
    squeue = Path("squeue")
    squeue.write_text("#!/bin/sh\n[ -e asked ] && echo RUNNING && exit\n: >asked; exit 1\n")
    squeue.chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setattr(slurm, "_PAUSES", [0])
    assert slurm.is_running()
