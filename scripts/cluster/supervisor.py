"""The batch process. It checks the nodes, trains on them, and then ends or requeues the job."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from ...common.errors import UserError
from ...common.files import write_atomically
from ...trainer.checkpoint.format import saved_checkpoints
from ...trainer.config import Config
from ...trainer.control.exits import reported_mistake
from ...trainer.control.status import read_status
from ...trainer.settings.compose import to_yaml
from ..doctor import SHARED_FAULT
from . import slurm
from .attempt import Attempt

HYPERPOD = Path("/opt/sagemaker_cluster")
_STOPPED_BY_THE_USER = ("train.stop_at", "train.max_minutes", "stop file")


@dataclass(frozen=True)
class Restart:
    cause: str
    without: list[str] = field(default_factory=list)  # nodes to leave out from now on


def supervise(config: Config) -> int:
    number = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    attempt = Attempt(config.run_dir / f"logs/job-{slurm.job_id()}", number)
    steps = _Steps(attempt, config.cluster.notice)
    if number == 0:  # a new cluster on an old file system counts its jobs from 1 again
        for stale in attempt.job_folder.glob("attempt-*"):
            shutil.rmtree(stale)
    try:
        _check_restarts(attempt, config, "Slurm requeued the job.")
        attempt.begin(_saved_step(config))
        write_atomically(attempt.config_file, to_yaml(config))
        nodes = slurm.nodes()
        _say(f"Job {slurm.job_id()}, attempt {number + 1}, on {', '.join(nodes)}.")
        steps.run("check", "--kill-on-bad-exit=0", "--wait=300")  # a node that hangs has failed
        restart = after_check(attempt, nodes)
        if not restart:
            # HyperPod swaps a failed node and runs this step again, inside the same allocation.
            hyperpod = ["--auto-resume=1"] if HYPERPOD.exists() else []
            steps.run("train", "--kill-on-bad-exit=1", *hyperpod)
            restart = after_training(attempt, nodes, saves=bool(config.checkpoint.every))
        if restart:
            _requeue(attempt, config, restart)
    except UserError:
        attempt.end_job()
        raise
    return 0


def after_check(attempt: Attempt, nodes: list[str]) -> Restart | None:
    _raise_any_mistake(attempt, nodes)
    if attempt.stop_file.exists():
        return Restart("Told to stop before training began.")
    lines, faulty, is_usable = [], [], True
    for node in nodes:
        file = attempt.check_file(node)
        report = json.loads(file.read_bytes()) if file.exists() else {"code": None, "findings": []}
        lines += [
            f"  {found['status']} on {found['node'] or 'all nodes'}: {found['detail']}"
            for found in report["findings"]
            if found["status"] != "ok"
        ]
        is_usable &= report["code"] == 0
        if report["code"] not in (0, SHARED_FAULT):
            faulty.append(node)
    findings = "".join(f"\n{line}" for line in dict.fromkeys(lines))
    if is_usable:
        _say(f"myelin doctor passed every node.{findings}")
        return None
    cause = f"myelin doctor did not pass {', '.join(faulty) or 'the network'}.{findings}"
    if faulty == nodes and attempt.number == 0:  # the cluster is set up wrongly
        raise UserError(cause)
    return Restart(cause, [] if faulty == nodes and len(nodes) > 1 else faulty)


def after_training(attempt: Attempt, nodes: list[str], saves: bool) -> Restart | None:
    _raise_any_mistake(attempt, nodes)
    status = read_status(attempt.status_file)
    state, reason = status.get("state"), status.get("reason", "")
    if state == "finished" or (state == "stopped" and reason in _STOPPED_BY_THE_USER):
        return None
    if state == "stopped" and not saves:
        raise UserError(
            f"Stopped at step {status['step']:,}, and checkpoint.every=0 saved nothing."
        )
    if state == "stopped":
        return Restart(f"Saved at step {status['step']:,}.")
    if attempt.stop_file.exists() and state != "crashed":
        return Restart("Told to stop, and did not finish stopping in time.")
    cause = f": {reason}" if reason else ""
    return Restart(f"Training broke off{cause}. Each node's log is in {attempt.job_folder}.")


def _raise_any_mistake(attempt: Attempt, nodes: list[str]) -> None:
    for node in nodes:
        if mistake := reported_mistake(attempt.error_file(node)):
            raise mistake
    status = read_status(attempt.status_file)
    if status.get("state") == "mistake":
        raise UserError(status["reason"])


def _requeue(attempt: Attempt, config: Config, restart: Restart) -> None:
    # Slurm's SIGTERM must not end the commands below.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if not slurm.is_running():
        _say(f"{restart.cause} Slurm has already ended or requeued the job.")
        return
    _check_restarts(attempt, config, restart.cause)
    _say(restart.cause)
    _say(f"Requeueing without {', '.join(restart.without)}." if restart.without else "Requeueing.")
    slurm.requeue(restart.without)


def _check_restarts(attempt: Attempt, config: Config, cause: str) -> None:
    restarts = config.cluster.restarts
    if attempt.fruitless(_saved_step(config)) > restarts:
        raise UserError(
            f"Giving up, with no new checkpoint after cluster.restarts={restarts} restarts. {cause}"
        )


def _saved_step(config: Config) -> int:
    return max(saved_checkpoints(config.run_dir), default=0)


def _say(text: str) -> None:
    print(f"myelin: {time.strftime('%Y-%m-%d %H:%M:%S')} {text}", flush=True)


class _Steps:
    """Runs one task on each node, and turns Slurm's signals into the trainer's stop file."""

    def __init__(self, attempt: Attempt, notice: int) -> None:
        self.attempt, self.notice = attempt, notice
        self.signalled: dict[int, float] = {}
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, lambda got, _: self.signalled.setdefault(got, time.monotonic()))

    def run(self, role: str, *options: str) -> None:
        """Shows the first node's log as it grows. Tasks write to files, which outlive scancel."""
        attempt = self.attempt
        task = [sys.executable, "-u", "-m", __package__, role, attempt.job_folder, attempt.number]
        command = ["srun", "--cpu-bind=none", "--export=ALL", *options, *map(str, task)]
        with attempt.log_file(slurm.node_name()).open("a+b") as log:
            step = subprocess.Popen(command, stdin=subprocess.DEVNULL)
            while True:
                if self.signalled:
                    attempt.stop_file.touch()
                is_over = step.poll() is not None or self._is_out_of_time()
                sys.stdout.buffer.write(log.read())
                sys.stdout.flush()
                if is_over:
                    return
                time.sleep(0.2)

    def _is_out_of_time(self) -> bool:
        """A job that reaches its limit is not requeued, so one that is slow to stop goes first."""
        warned = self.signalled.get(signal.SIGUSR1)
        return warned is not None and time.monotonic() > warned + 0.9 * self.notice
