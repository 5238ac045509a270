"""Adds the devices' utilisation and error counters to a run's metrics."""

import socket
import statistics
from collections.abc import Iterator
from contextlib import contextmanager

from ..backends.neuron_tools import Reading
from .console import log
from .records import Metrics
from .report import Report


@contextmanager
def device_counters(report: Report) -> Iterator[None]:
    """One rank follows each node. Errors are totals over all nodes, since this launch."""
    world = report.world
    monitor = report.backend.monitor() if world.local_rank == 0 else None
    totals = dict.fromkeys(("ecc_corrected", "ecc_uncorrected", "runtime_errors"), 0)

    def probe() -> Metrics:
        own = (socket.gethostname(), monitor.take()) if monitor else None
        nodes: list[tuple[str, Reading]] = [node for node in world.gather(own) if node]
        for name, reading in nodes:
            totals["ecc_corrected"] += reading.ecc_corrected.total()
            totals["ecc_uncorrected"] += reading.ecc_uncorrected.total()
            totals["runtime_errors"] += reading.errors.total()
            for fault in reading.faults():
                log.warning(f"On {name}, {fault}. Run myelin doctor there.")
        busy = [share for _, reading in nodes for share in reading.utilizations]
        return {"utilization": statistics.fmean(busy) if busy else None, **totals}

    if any(world.gather(monitor is not None)):
        report.probes.append(probe)
    try:
        yield
    finally:
        if monitor:
            monitor.close()
