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


def slow_ones(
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
