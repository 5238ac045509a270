"""The checks that a node makes of itself. None starts a device or uses the network."""

import os
import platform
import resource
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib import metadata
from pathlib import Path

import psutil

from ...common.files import cache_root
from ...common.units import GIB
from ..backends.choice import NEFF_CACHE
from ..backends.instances import Instance
from ..backends.neuron_tools import Monitor, parse_listing, start_tool
from .findings import FAULT, OK, WARNING

Verdicts = Iterator[tuple[str, str]]  # a status and its detail

SYSFS = Path("/sys")
_TOOL_SECONDS = 60
_SHARED_FILESYSTEMS = ("lustre", "nfs", "nfs4", "gpfs", "beegfs", "wekafs", "ceph")


def versions() -> Verdicts:
    found = {"Python": platform.python_version()}
    for package in ("myelin-train", "torch", "torch-neuronx", "neuronx-cc", "nki"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    for driver in ("neuron", "nvidia", "efa"):
        found[f"{driver} driver"] = _read(SYSFS / "module" / driver / "version")
    yield OK, ", ".join(f"{name} {version}" for name, version in found.items() if version)


def neuron_chips(instance: Instance | None) -> Verdicts:
    with start_tool("neuron-ls", "--json-output") as tool:
        try:
            text = tool.communicate(timeout=_TOOL_SECONDS)[0]
        except subprocess.TimeoutExpired:
            tool.kill()
            text = "it did not answer"
    if tool.returncode:
        yield FAULT, f"neuron-ls failed: {text.strip()}"
        return
    chips = parse_listing(text)
    cores, memory = sum(len(c.cores) for c in chips), sum(c.memory_bytes for c in chips) / GIB
    yield OK, f"{len(chips)} chips, {cores} logical cores, {memory:.0f} GiB"
    if instance and (absent := set(range(instance.chips)) - {chip.index for chip in chips}):
        yield FAULT, f"A {instance.name} has {instance.chips} chips. Missing: {sorted(absent)}."
    for chip in chips:
        if chip.processes:
            yield FAULT, f"chip {chip.index} is held by the processes {chip.processes}"


def neuron_errors() -> Verdicts:
    with closing(Monitor()) as monitor:
        monitor.has_spoken.wait(_TOOL_SECONDS)
        reading = monitor.take()
    faults = reading.faults()
    # The monitor counts its own few seconds; the driver has counted since it loaded.
    for chip in sorted(SYSFS.glob("devices/virtual/neuron_device/neuron*")):
        name = chip.name.replace("neuron", "chip ")
        if parts := _read(chip / "health_status/unhealthy_components"):
            faults.append(f"{name} reports these as unhealthy: {parts}")
        for counter in ("mem_ecc_uncorrected", "sram_ecc_uncorrected"):
            places = (
                "health_status/ecc_counters",
                "stats/hardware",
            )  # from driver 2.31, and before
            if count := max(int(_read(chip / place / counter) or 0) for place in places):
                faults.append(f"{name} has {counter} = {count} since the driver loaded")
    yield from ((FAULT, fault) for fault in faults)
    if not reading.reports:
        yield WARNING, "neuron-monitor gave no report"
    elif errors := +reading.errors:
        yield WARNING, f"Running programs met errors: {dict(errors)}"
    elif not faults:
        yield OK, f"no uncorrected ECC or runtime errors; {reading.ecc_corrected.total()} corrected"


def efa(is_needed: bool) -> Verdicts:
    adapters = sorted(SYSFS.glob("class/infiniband/*"))
    adapters = [a for a in adapters if (a / "device/driver").resolve().name == "efa"]
    if not adapters and is_needed:
        yield FAULT, "No EFA device. Launch the instance with EFA on, and install the EFA software."
        return
    yield OK, f"{len(adapters)} EFA devices"
    for adapter in adapters:
        if "ACTIVE" not in (state := _read(adapter / "ports/1/state")):
            yield FAULT if is_needed else WARNING, f"{adapter.name} is not active: {state}"


def is_on_ec2() -> bool:
    return _read(SYSFS / "devices/virtual/dmi/id/sys_vendor") == "Amazon EC2"


def limits(ranks: int, pins_memory: bool) -> Verdicts:
    locked, files = (
        resource.getrlimit(limit)[0] for limit in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE)
    )
    yield OK, f"{files:,} open files; {psutil.virtual_memory().total / GIB:.0f} GiB of memory"
    if pins_memory and locked != resource.RLIM_INFINITY:
        yield (
            WARNING,
            f"EFA locks memory, which is limited to {locked:,} bytes: ulimit -l unlimited",
        )
    if 0 <= files < (wanted := 256 + 4 * ranks):  # rank 0 holds sockets to every other
        yield WARNING, f"{ranks} ranks need about {wanted:,} open files: ulimit -n {wanted}"


def cache(nodes: int, holds_neffs: bool) -> Verdicts:
    folder = Path(os.environ[NEFF_CACHE]) if holds_neffs else cache_root()
    yield from disk(folder, nodes)
    locks = Path(os.environ.get("TORCH_NEURONX_NEFF_LOCAL_CACHE_DIR", "/tmp/local_cache"))
    if holds_neffs and (kind := _filesystem(locks)) in _SHARED_FILESYSTEMS:
        yield FAULT, f"TORCH_NEURONX_NEFF_LOCAL_CACHE_DIR holds locks, and {locks} is on {kind}."


def disk(folder: Path, nodes: int) -> Verdicts:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"0")
    except OSError as error:
        yield FAULT, f"{folder} cannot be written: {error.strerror}"
        return
    free, kind = shutil.disk_usage(existing).free / GIB, _filesystem(existing)
    yield OK if free >= 10 else WARNING, f"{folder}: {free:,.0f} GiB free, on {kind}"
    if nodes > 1 and kind not in _SHARED_FILESYSTEMS:
        yield WARNING, f"Every node must see the same {folder}, and {kind} is usually local."


def _filesystem(path: Path) -> str:
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = path.resolve()
    return next((mounts[p] for p in (path, *path.parents) if p in mounts), "an unknown filesystem")


def _read(file: Path) -> str:
    return file.read_text().strip() if file.exists() else ""
