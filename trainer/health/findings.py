"""What a check finds, and what shows only when nodes are compared."""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

OK, WARNING, FAULT = "ok", "warning", "fault"
_SLOW, _TOO_SLOW = 0.9, 0.6  # of the median


@dataclass(frozen=True)
class Finding:
    node: str | None  # None for the allocation as a whole
    check: str
    status: str
    detail: str


@dataclass
class Progress:
    """Of one device, through its exercise."""

    node: str
    device: str  # as in neuron:3
    stage: str = "start"  # then matmul, all-reduce and done
    tflops: float = 0.0
    node_gb_per_s: float = 0.0  # bus bandwidth among this node's ranks, if there are other nodes
    gb_per_s: float = 0.0
    error: str = ""
    failed_at: float = 0.0


def odd_nodes(findings: Sequence[Finding]) -> Iterator[Finding]:
    """The nodes of a job must have the same software and hardware."""
    for check in ("versions", "devices", "chips", "efa"):
        details = [(f.node, f.detail) for f in findings if (f.check, f.status) == (check, OK)]
        counts = Counter(detail for _, detail in details).most_common()
        if len(counts) > 1 and counts[0][1] == counts[1][1]:
            listed = "; ".join(f"{node} has {detail}" for node, detail in details)
            yield Finding(None, check, FAULT, f"The nodes differ: {listed}.")
        elif len(counts) > 1:
            usual = counts[0][0]
            for node, detail in details:
                if detail != usual:
                    yield Finding(node, check, FAULT, f"{detail}, where most nodes have {usual}")


def judge(ranks: Sequence[Progress], is_steady: bool) -> Iterator[Finding]:
    if failed := [rank for rank in ranks if rank.error]:
        # The first is the cause, and the rest lost their connections. A crash records no time.
        first = min(failed, key=lambda rank: rank.failed_at)
        # Any rank may be the first to notice a broken link.
        is_its_own = first.stage != "all-reduce" or not first.failed_at
        detail = f"{first.device} of {first.node} failed: {first.error}"
        yield Finding(first.node if is_its_own else None, first.stage, FAULT, detail)
    elif stuck := [rank for rank in ranks if rank.stage == "matmul"]:
        for rank in stuck:
            yield Finding(rank.node, "matmul", FAULT, f"{rank.device} did not finish in time")
    elif stages := {rank.stage for rank in ranks} - {"done"}:
        detail = "The ranks did not finish in time. Check the links between them, or use --timeout."
        yield Finding(None, max(stages), FAULT, detail)
    else:
        speeds = {(rank.node, rank.device): rank.tflops for rank in ranks}
        yield from _slow_ones("matmul", speeds, "TFLOP/s a device", is_steady)
        if ranks[0].node_gb_per_s:
            speeds = {(rank.node, "this node"): rank.node_gb_per_s for rank in ranks}
            yield from _slow_ones("all-reduce", speeds, "GB/s within a node", is_steady)
        if speed := ranks[0].gb_per_s:
            yield Finding(None, "all-reduce", OK, f"{speed:.3g} GB/s over {len(ranks)} ranks")


def _slow_ones(
    check: str, speeds: Mapping[tuple[str, str], float], unit: str, is_steady: bool
) -> Iterator[Finding]:
    """`speeds` is by node and part. Shared CPUs are not steady enough to condemn one."""
    median = statistics.median(speeds.values())
    spread = f"from {min(speeds.values()):.3g} to {max(speeds.values()):.3g}"
    yield Finding(None, check, OK, f"{median:.3g} {unit}" + f" ({spread})" * (len(speeds) > 1))
    for (node, part), speed in speeds.items():
        if speed < _SLOW * median:
            condemned = is_steady and len(speeds) > 2 and speed < _TOO_SLOW * median
            detail = f"{part} is slow: {speed:.3g} {unit}, {speed / median:.0%} of the median"
            yield Finding(node, check, FAULT if condemned else WARNING, detail)
