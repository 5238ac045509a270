"""Starts fresh trainer processes: the ranks of a node, or the points of a sweep."""

import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from ...common.cores import usable_cores
from ..config import Config
from ..settings.compose import to_yaml
from ..world import World
from .exits import ERROR_FILE, MISTAKE, reported_mistake
from .stop import stop_signals

_GRACE_SECONDS = 5  # for the ranks that outlive a failed one to record what they saw


def threads_per_rank(ranks: int) -> int:
    return max(1, len(usable_cores()) // ranks)


def rank_environments(node: World, count: int) -> list[dict[str, str]]:
    """Turns this lone rank into `count`. Under torchrun they meet at its address, on any node."""
    shared = {"WORLD_SIZE": node.size * count, "LOCAL_WORLD_SIZE": count}
    if "OMP_NUM_THREADS" not in os.environ:
        shared["OMP_NUM_THREADS"] = threads_per_rank(count)
    if node.size == 1:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address, port = probe.getsockname()
        shared |= {"MASTER_ADDR": address, "MASTER_PORT": port}
        shared |= {"TORCHELASTIC_USE_AGENT_STORE": False}
    ranks = [{"RANK": node.rank * count + i, "LOCAL_RANK": i} for i in range(count)]
    return [{name: str(value) for name, value in (shared | rank).items()} for rank in ranks]


def run_processes(config: Config, environments: Sequence[dict[str, str]]) -> tuple[int, bool]:
    """Trains in one process per environment. Returns the exit code, and whether a signal came."""
    with tempfile.TemporaryDirectory(prefix="myelin-") as folder:
        config_file = Path(folder, "config.yaml")
        config_file.write_text(to_yaml(config), encoding="utf-8")
        return run_module(["myelin.trainer", "--config-file", config_file], environments)


def run_module(
    words: Sequence[str | Path], environments: Sequence[dict[str, str]]
) -> tuple[int, bool]:
    """The same for any `python -m`. A user's mistake in any of the processes is raised here."""
    command = [sys.executable, "-u", "-m", *words]
    with tempfile.TemporaryDirectory(prefix="myelin-") as folder:
        error_file = Path(folder, "ranks", "error.json")  # only the first to fail writes it
        error_file.parent.mkdir()
        shared = os.environ | {ERROR_FILE: str(error_file)}
        children = [subprocess.Popen(command, env=shared | own) for own in environments]
        outcome = _supervise(children, int(environments[0].get("RANK", 0)))
        if mistake := reported_mistake(error_file):
            raise mistake
        return outcome


def _supervise(children: Sequence[subprocess.Popen[bytes]], first_rank: int) -> tuple[int, bool]:
    received = []

    def forward(number: signal.Signals) -> None:
        received.append(number)
        for child in children:
            child.send_signal(number)

    with stop_signals(forward):
        try:
            deadline = math.inf
            while None in (codes := [child.poll() for child in children]):
                if any(codes):
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
                if MISTAKE in codes or time.monotonic() > deadline:
                    break
                time.sleep(0.05)
        finally:
            for child in children:  # without one rank, the others could only hang
                child.kill()
                child.wait()
    # A rank that was killed is the cause; those that then lost their connections are not.
    code, index = min(((code, i) for i, code in enumerate(codes) if code), default=(0, 0))
    if code < 0 and not received:
        name = signal.Signals(-code).name
        print(f"myelin: rank {first_rank + index} was killed by {name}", file=sys.stderr)
    return (128 - code if code < 0 else code), bool(received)
