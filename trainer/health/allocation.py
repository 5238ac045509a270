"""Examines an allocation. One process a node checks it, then watches its devices work."""

import multiprocessing
import socket
import time
from contextlib import suppress
from datetime import timedelta

from ..backends.node import Node, check_node
from ..config import Config
from ..control.spawn import rank_environments
from ..world import World
from .exercise import exercise
from .findings import FAULT, Finding, Progress, judge, odd_nodes


def examine(
    config: Config, nodes: World, timeout: float, size: int | None
) -> tuple[list[Finding], bool]:
    """The findings, and whether they are those of every node. `nodes` has one rank a node."""
    node = check_node(config, nodes.size)
    try:
        if nodes.size > 1:
            import torch.distributed as dist

            dist.init_process_group(
                "gloo", rank=nodes.rank, world_size=nodes.size, timeout=timedelta(seconds=timeout)
            )
        findings = [finding for theirs in nodes.gather(node.findings) for finding in theirs]
        findings += list(odd_nodes(findings))
        if not any(finding.status == FAULT for finding in findings):
            size = size or (4096 if node.has_accelerators else 512)
            findings += judge(_exercise(nodes, node, size, timeout), node.has_accelerators)
    except RuntimeError as error:  # another node's loss must not read as this node's fault
        detail = f"The {nodes.size} nodes did not meet, or lost touch: {error}".splitlines()[0]
        return [*node.findings, Finding(None, "meeting", FAULT, detail)], False
    return findings, True


def _exercise(nodes: World, node: Node, size: int, timeout: float) -> list[Progress]:
    """Every rank's progress, once all are done, one has failed or the time is up."""
    with socket.socket() as probe:
        probe.bind(("", 0))  # the launcher's port is taken by the nodes' own meeting
        port = nodes.gather(probe.getsockname()[1])[0]
    meeting = {"MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "False"}
    spawning, deadline = multiprocessing.get_context("spawn"), time.monotonic() + timeout
    own, children = [Progress(node.name, f"{node.device}:{i}") for i in range(node.ranks)], []
    try:
        for progress, environment in zip(own, rank_environments(nodes, node.ranks), strict=True):
            reports, sender = spawning.Pipe(duplex=False)
            arguments = environment | meeting, size, progress, sender
            (child := spawning.Process(target=exercise, args=arguments)).start()
            children.append((child, reports))
        while True:
            for index, (child, reports) in enumerate(children):
                with suppress(EOFError):
                    while reports.poll():
                        own[index] = reports.recv()
                if child.exitcode:
                    own[index].error = f"its process died with exit code {child.exitcode}"
            states = nodes.gather((own, time.monotonic() > deadline))
            ranks = [rank for theirs, _ in states for rank in theirs]
            has_failed = any(is_late for _, is_late in states) or any(r.error for r in ranks)
            if has_failed or all(rank.stage == "done" for rank in ranks):
                return ranks
            time.sleep(0.2)
    finally:
        for child, _ in children:
            child.kill()
            child.join()
