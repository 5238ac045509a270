"""The one task that srun starts on each node.

It stands in for torchrun, which would order nodes by name, turn every exit code into 1, and kill
a save 30 seconds after a signal. The trainer itself starts a rank for each device.
"""

import json
import os
import socket
import subprocess
import sys
from typing import NoReturn

import psutil

from ...common.files import write_atomically
from ...trainer.control.exits import ERROR_FILE, MISTAKE
from ...trainer.control.status import STATUS_FILE
from ...trainer.control.stop import STOP_FILE
from . import slurm
from .attempt import Attempt

# Below the ports that Linux hands out. Two, or a quick node would meet a slow node's doctor.
_CHECK_PORT, _TRAIN_PORT = 29499, 29500
_MYELIN = [sys.executable, "-u", "-c", "from myelin.scripts.cli import main; main()"]


def check(attempt: Attempt) -> None:
    environment = _enter(attempt, _CHECK_PORT)
    command = [*_MYELIN, "doctor", "--json", "--config-file", attempt.config_file]
    done = subprocess.run(command, env=environment, capture_output=True, errors="replace")
    try:
        findings = json.loads(done.stdout)["findings"]
    except ValueError:  # only the first node reports, unless they could not meet
        findings = []
    if done.returncode != MISTAKE:  # which the supervisor shows, once
        print(done.stderr, end="")
    report = {"code": done.returncode, "findings": findings}
    write_atomically(attempt.check_file(slurm.node_name()), json.dumps(report))


def train(attempt: Attempt) -> NoReturn:
    """Becomes the trainer, because Slurm signals only the tasks that it started."""
    environment = _enter(attempt, _TRAIN_PORT) | {
        STOP_FILE: str(attempt.stop_file),
        ERROR_FILE: str(attempt.error_file(slurm.node_name())),
    }
    command = [*_MYELIN, "train", "--config-file", attempt.config_file]
    os.execve(sys.executable, command, environment)


def _enter(attempt: Attempt, port: int) -> dict[str, str]:
    """Sends output to this node's log. Returns the environment of a lone rank on this node."""
    name = slurm.node_name()
    attempt.check_file(name).parent.mkdir(exist_ok=True)
    with attempt.log_file(name).open("ab") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    return {**placement(name, port), STATUS_FILE: str(attempt.status_file)}


def placement(name: str, port: int) -> dict[str, str]:
    nodes = slurm.nodes()
    rank, first = nodes.index(name), slurm.address(nodes[0])
    defaults = {}
    if len(nodes) > 1:
        # A node with many cards may resolve its own name to one that the others cannot reach.
        interface = interface_towards(first if rank else slurm.address(nodes[1]))
        defaults = {f"{library}_SOCKET_IFNAME": interface for library in ("GLOO", "NCCL", "CCOM")}
    place = {"RANK": rank, "WORLD_SIZE": len(nodes), "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    place |= {"MASTER_ADDR": first, "MASTER_PORT": port}
    return defaults | dict(os.environ) | {key: str(value) for key, value in place.items()}


def interface_towards(address: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, _TRAIN_PORT))  # picks a route and sends nothing
        own = probe.getsockname()[0]
    cards = psutil.net_if_addrs()
    return next(card for card in cards if any(entry.address == own for entry in cards[card]))
