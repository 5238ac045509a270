"""Slurm's commands. submitit is no help here: it requeues by pickling a Python callable."""

import os
import subprocess
import time
from contextlib import suppress

from ...common.errors import UserError

_PAUSES = (1, 4, 15, 40)


def call(*command: str, stdin: str = "") -> str:
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8")
    except FileNotFoundError:
        raise UserError(
            f"{command[0]} was not found. Run this on a Slurm cluster's head or login node, or "
            "print the job script with --dry-run."
        ) from None
    if done.returncode:
        raise UserError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout.strip()


def sbatch(script: str, *options: str) -> str:
    """Returns the job's id."""
    return call("sbatch", "--parsable", *options, stdin=script).partition(";")[0]


def job_id() -> str:
    return os.environ["SLURM_JOB_ID"]


def node_name() -> str:
    return os.environ["SLURMD_NODENAME"]


def nodes() -> list[str]:
    """This job's nodes in Slurm's order. SLURM_JOB_NODELIST is stale once HyperPod swaps one."""
    return _insist("scontrol", "show", "hostnames", _job_field("%N")).split()


def address(node: str) -> str:
    command = ["sinfo", "--noheader", "--all", "--Node", f"--nodes={node}", "--format=%o"]
    return _insist(*command).split()[0]  # a line for each partition that it is in


def is_running() -> bool:
    return _job_field("%T") == "RUNNING"


def requeue(without: list[str]) -> None:
    """Slurm answers with SIGTERM, and starts the job again only once this process has ended."""
    # A plain `requeue` would also revive a job that was cancelled a moment ago.
    _insist("scontrol", "requeue", "Incomplete", job_id())
    if without:  # only a waiting job can be changed
        excluded = ",".join(filter(None, [_job_field("%x"), *without]))
        _insist("scontrol", "update", f"JobId={job_id()}", f"ExcNodeList={excluded}")


def _job_field(field: str) -> str:
    job = f"--jobs={job_id()}"
    return _insist("squeue", "--noheader", "--states=all", job, f"--format={field}")


def _insist(*command: str) -> str:
    """A controller that is busy or restarting for a moment must not end a week's run."""
    for seconds in _PAUSES:
        with suppress(UserError):
            return call(*command)
        time.sleep(seconds)
    return call(*command)
