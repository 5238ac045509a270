"""Reads `neuron-ls` and `neuron-monitor`. Free of torch."""

import json
import os
import shutil
import subprocess
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

_TOOLS = "/opt/aws/neuron/bin"  # not on the PATH of a Slurm job


def start_tool(name: str, *arguments: str) -> subprocess.Popen[str]:
    """Raises `FileNotFoundError` if it is not installed."""
    program = shutil.which(name) or f"{_TOOLS}/{name}"
    # The tools like to label their output from the EC2 metadata service.
    environment = os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
    return subprocess.Popen(
        [program, *arguments],
        env=environment,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


@dataclass(frozen=True)
class ListedChip:
    index: int
    cores: list[int]  # logical, numbered across the node
    memory_bytes: int
    processes: list[int]


def parse_listing(text: str) -> list[ListedChip]:
    """From `neuron-ls --json-output`."""
    return [
        ListedChip(
            chip["neuron_device"],
            chip["neuroncore_ids"],
            chip["memory_size"],
            [process["pid"] for process in chip.get("neuron_processes") or ()],
        )
        for chip in json.loads(text) or ()
    ]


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
        self.reports += 1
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
        self._process = start_tool("neuron-monitor")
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
        assert self._process.stdout
        try:
            for line in self._process.stdout:
                if line.startswith("{"):  # the rest is its log
                    with self._lock:
                        self._reading.add(json.loads(line))
                    self.has_spoken.set()
        finally:
            self.has_spoken.set()
