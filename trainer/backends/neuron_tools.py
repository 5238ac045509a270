"""Starts AWS's tools, and follows `neuron-monitor`. Free of torch."""

import json
import os
import shutil
import subprocess
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

_TOOLS = "/opt/aws/neuron/bin"  # not on the PATH of a Slurm job


def tool(name: str, *arguments: str) -> dict[str, Any]:
    """How `subprocess` starts it, which raises `FileNotFoundError` if it is not installed."""
    return {
        "args": [shutil.which(name) or f"{_TOOLS}/{name}", *arguments],
        # The tools like to label their output from the EC2 metadata service.
        "env": os.environ | {"AWS_EC2_METADATA_DISABLED": "true"},
        "text": True,
        "stdin": subprocess.DEVNULL,
        "stderr": subprocess.STDOUT,
    }


@dataclass
class Reading:
    """A node's counters over some time."""

    utilizations: list[float] = field(default_factory=list)  # of each core in each report, 0 to 1
    ecc_corrected: Counter[int] = field(default_factory=Counter)  # by chip
    ecc_uncorrected: Counter[int] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)  # of executions, by kind
    reports: int = 0

    def add(self, report: dict[str, Any]) -> None:
        """Takes one line of `neuron-monitor`, whose counts are those of its own period."""
        for chip in _inside(report, "system_data", "neuron_hw_counters", "neuron_devices"):
            index = chip["neuron_device_index"]
            for memory in ("mem", "sram"):
                self.ecc_corrected[index] += chip.get(f"{memory}_ecc_corrected", 0)
                self.ecc_uncorrected[index] += chip.get(f"{memory}_ecc_uncorrected", 0)
        busy: Counter[str] = Counter()  # a process can list, as idle, cores that are another's
        for process in _inside(report, "neuron_runtime_data"):
            cores = _inside(process, "report", "neuroncore_counters", "neuroncores_in_use")
            busy.update({core: row["neuroncore_utilization"] for core, row in cores.items()})
            self.errors.update(_inside(process, "report", "execution_stats", "error_summary"))
        self.utilizations += [percent / 100 for percent in busy.values()]
        self.reports += 1

    def faults(self) -> list[str]:
        """What points to the hardware rather than to a program."""
        found = [
            f"chip {index} had {count} uncorrected ECC errors"
            for index, count in sorted((+self.ecc_uncorrected).items())
        ]
        if count := self.errors["hardware"]:
            found.append(f"{count} executions ended in a hardware error")
        return found


def _inside(document: Any, *keys: str) -> Any:
    """A group that is switched off or has failed is missing or null."""
    for key in keys:
        document = document.get(key) or {}
    return document


class Monitor:
    """Follows `neuron-monitor`, which reports every five seconds, on a thread."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(**tool("neuron-monitor"), stdout=subprocess.PIPE)
        self._reading, self._lock = Reading(), threading.Lock()
        self.has_spoken = threading.Event()  # a report has come, or none ever will
        threading.Thread(target=self._follow, name="neuron-monitor", daemon=True).start()

    def take(self) -> Reading:
        """What has come since the last call."""
        with self._lock:
            reading, self._reading = self._reading, Reading()
        return reading

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _follow(self) -> None:
        for line in self._process.stdout or ():
            # The other lines are its log, and a last one that was cut short.
            with suppress(ValueError, KeyError, AttributeError), self._lock:
                self._reading.add(json.loads(line))
                self.has_spoken.set()
        self.has_spoken.set()
