"""Examines an allocation. One process a node checks it, then watches its devices work."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from ...common.errors import UserError
from ..backends.choice import choose_backend
from ..backends.instances import expected_device
from ..config import Config
from ..control.spawn import rank_environments
from ..world import World
from . import node
from .exercise import Progress
from .findings import FAULT, OK, WARNING, Finding, odd_nodes, slow_ones


@dataclass(frozen=True)
class Rank:
    node: str
    device: str
    progress: Progress


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def examine(
    config: Config, nodes: World, timeout: float, size: int | None
) -> tuple[list[Finding], bool]:
    """The findings, and whether they are those of every node. `nodes` has one rank a node."""
    own, device, ranks = check_node(config, nodes.size)
    try:
        if nodes.size > 1:
            import torch.distributed as dist

            dist.init_process_group(
                "gloo", rank=nodes.rank, world_size=nodes.size, timeout=timedelta(seconds=timeout)
            )
        findings = [finding for theirs in nodes.gather(own) for finding in theirs]
        findings += list(odd_nodes(findings))
        if not any(finding.status == FAULT for finding in findings):
            is_accelerator = device != "cpu"
            size = size or (4096 if is_accelerator else 512)
            findings += judge(_exercise(nodes, device, ranks, size, timeout), is_accelerator)
    except RuntimeError as error:  # another node's loss must not read as this node's fault
        detail = f"The {nodes.size} nodes did not meet, or lost touch: {error}".splitlines()[0]
        return [*own, Finding(None, "meeting", FAULT, detail)], False
    return findings, True


def check_node(config: Config, nodes: int) -> tuple[list[Finding], str, int]:
    """The findings, the kind of device, and the ranks that this node would start."""
    device, instance = expected_device(config.device, config.cluster.instance)
    ranks, refusal = 0, None
    try:
        backend = choose_backend(device)
        device, visible = backend.name, backend.device_count()
        ranks = config.cluster.ranks_per_node or visible
        backend.check_world(World(local_size=ranks))
        if instance and visible < instance.ranks:
            raise UserError(
                f"torch sees {visible} devices; a {instance.name} has {instance.ranks}."
            )
    except UserError as error:
        refusal = str(error)

    is_neuron = device == "neuron"
    joins_nodes = nodes > 1 or (is_neuron and config.parallel.pp > 1)  # Neuron's P2P uses EFA
    needs_efa = joins_nodes and device != "cpu" and bool(is_neuron or instance or node.is_on_ec2())
    checks = {
        "versions": node.versions(),
        "devices": [(FAULT, refusal) if refusal else (OK, f"{ranks} x {device}")],
        "chips": node.neuron_chips(instance) if is_neuron else [],
        "errors": node.neuron_errors() if is_neuron else [],
        "efa": node.efa(needs_efa) if device != "cpu" else [],
        "limits": node.limits(ranks * nodes, needs_efa),
        "cache": node.cache(nodes, is_neuron),
        "disk": node.disk(config.run_dir, nodes),
    }
    findings = []
    for check, verdicts in checks.items():
        try:
            for status, detail in verdicts:
                findings.append(Finding(node_name(), check, status, detail))
        except (OSError, ValueError, KeyError) as error:  # a tool is missing, or talks nonsense
            detail = f"The check failed: {type(error).__name__}: {error}"
            findings.append(Finding(node_name(), check, WARNING, detail))
    return findings, device, ranks


def _exercise(nodes: World, device: str, count: int, size: int, timeout: float) -> list[Rank]:
    """Every rank's progress, once all are done, one has failed or the time is up."""
    with socket.socket() as probe:
        probe.bind(("", 0))  # the launcher's port is taken by the nodes' own meeting
        port = nodes.gather(probe.getsockname()[1])[0]
    meeting = {"MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "False"}
    deadline, children = time.monotonic() + timeout, []
    with tempfile.TemporaryDirectory(prefix="myelin-") as folder:
        try:
            for index, environment in enumerate(rank_environments(nodes, count)):
                file = Path(folder, str(index))
                command = [sys.executable, "-m", f"{__package__}.exercise", device, str(size), file]
                environment = os.environ | environment | meeting
                # Our own standard output is the report's.
                children.append((subprocess.Popen(command, env=environment, stdout=2), file))
            while True:
                own = [
                    Rank(node_name(), f"{device}:{index}", _progress(*child))
                    for index, child in enumerate(children)
                ]
                states = nodes.gather((own, time.monotonic() > deadline))
                ranks = [rank for theirs, _ in states for rank in theirs]
                if (
                    any(is_late for _, is_late in states)
                    or any(rank.progress.error for rank in ranks)
                    or all(rank.progress.stage == "done" for rank in ranks)
                ):
                    return ranks
                time.sleep(0.2)
        finally:
            for child, _ in children:
                child.kill()
                child.wait()


def _progress(child: subprocess.Popen[bytes], file: Path) -> Progress:
    code = child.poll()
    progress = Progress(**json.loads(file.read_text())) if file.exists() else Progress()
    if code:
        progress.error = f"its process died with exit code {code}"
    return progress


def judge(ranks: Sequence[Rank], is_steady: bool) -> Iterator[Finding]:
    if failed := [rank for rank in ranks if rank.progress.error]:
        # The first is the cause, and the rest lost their connections. A crash records no time.
        first = min(failed, key=lambda rank: rank.progress.failed_at)
        progress = first.progress
        # Any rank may be the first to notice a broken link.
        is_its_own = progress.stage != "all-reduce" or not progress.failed_at
        detail = f"{first.device} of {first.node} failed: {progress.error}"
        yield Finding(first.node if is_its_own else None, progress.stage, FAULT, detail)
    elif stuck := [rank for rank in ranks if rank.progress.stage == "matmul"]:
        for rank in stuck:
            yield Finding(rank.node, "matmul", FAULT, f"{rank.device} did not finish in time")
    elif stages := {rank.progress.stage for rank in ranks} - {"done"}:
        detail = "The ranks did not finish in time. Check the links between them, or use --timeout."
        yield Finding(None, max(stages), FAULT, detail)
    else:
        speeds = {(rank.node, rank.device): rank.progress.tflops for rank in ranks}
        yield from slow_ones("matmul", speeds, "TFLOP/s a device", is_steady)
        if ranks[0].progress.node_gb_per_s:
            speeds = {(rank.node, "this node"): rank.progress.node_gb_per_s for rank in ranks}
            yield from slow_ones("all-reduce", speeds, "GB/s within a node", is_steady)
        if speed := ranks[0].progress.gb_per_s:
            yield Finding(None, "all-reduce", OK, f"{speed:.3g} GB/s over {len(ranks)} ranks")
