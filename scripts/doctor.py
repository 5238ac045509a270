"""`myelin doctor`: checks this node, or an allocation when it runs once on each of its nodes."""

import argparse
import json
import math
from collections.abc import Sequence
from dataclasses import asdict

from ..common.errors import UserError
from ..trainer.health.findings import FAULT, OK, Finding
from ..trainer.settings.arguments import add_config_arguments, read_config
from ..trainer.world import World

OWN_FAULT, SHARED_FAULT = 1, 3  # exit codes: this node is to blame; no one node is


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument(
        "--timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="for the nodes to meet, and for the devices to finish (300)",
    )
    parser.add_argument(
        "--size", type=int, metavar="N", help="side of the test matrices (4096; 512 on CPU)"
    )


def run(arguments: argparse.Namespace) -> int:
    from ..trainer.backends.node import node_name
    from ..trainer.health.allocation import examine

    if not 0 < arguments.timeout < math.inf or (arguments.size is not None and arguments.size < 1):
        raise UserError("--timeout and --size must be more than 0.")
    world = World.from_environment()
    if world.local_rank:  # the node's first process starts the ranks that it needs
        return 0
    nodes = World(world.rank // world.local_size, world.size // world.local_size)
    findings, met = examine(read_config(arguments), nodes, arguments.timeout, arguments.size)
    blamed = {finding.node for finding in findings if finding.status == FAULT}
    if nodes.is_main or not met:
        faulty = sorted(filter(None, blamed))
        report = {"ok": not blamed, "faulty_nodes": faulty, "findings": [*map(asdict, findings)]}
        print(json.dumps(report) if arguments.json else _table(findings, faulty), flush=True)
    if met:
        nodes.gather(None)  # a launcher ends every node as soon as one has failed
    return OWN_FAULT if node_name() in blamed else SHARED_FAULT if None in blamed else 0


def _table(findings: Sequence[Finding], faulty: Sequence[str]) -> str:
    """Healthy nodes are alike, so the first speaks for them."""
    shown = [f for f in findings if f.status != OK or f.node in (findings[0].node, None)]
    width = max(len(finding.node or "all") for finding in shown)
    lines = [f"{f.status:<9}{f.node or 'all':<{width}}  {f.check:<12}{f.detail}" for f in shown]
    faults = sum(finding.status == FAULT for finding in findings)
    where = f", on {', '.join(faulty)}" if faulty else ""
    return "\n".join([*lines, "", f"Faults: {faults}{where}." if faults else "No faults."])
