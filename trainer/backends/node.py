"""The checks that a node makes of itself, for `doctor`. None starts a device or uses the network.

They must work where no backend can be made, so they are free of torch.
"""

import json
import os
import platform
import resource
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil

from ...common.errors import UserError
from ...common.files import cache_root
from ...common.units import GIB
from ..config import Config
from ..health.findings import FAULT, OK, WARNING, Finding
from ..world import World
from .choice import NEFF_CACHE, choose_backend
from .instances import Instance, expected_device
from .neuron_tools import Monitor, tool

Verdicts = Iterator[tuple[str, str]]  # a status and its detail

SYSFS = Path("/sys")
_PACKAGES = "myelin-train", "torch", "triton", "torch-neuronx", "neuronx-cc", "nki"
_TOOL_SECONDS = 60
_ECC_PLACES = "health_status/ecc_counters", "stats/hardware"  # from driver 2.31, and before
_SHARED_FILESYSTEMS = ("lustre", "nfs", "nfs4", "gpfs", "beegfs", "wekafs", "ceph")


@dataclass(frozen=True)
class Node:
    name: str
    device: str
    ranks: int  # that it would start
    has_accelerators: bool
    findings: list[Finding]


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def check_node(config: Config, nodes: int) -> Node:
    device, instance = expected_device(config.device, config.cluster.instance)
    name, ranks, findings = node_name(), 0, []
    try:
        backend = choose_backend(device)
        device, visible = backend.name, backend.device_count()
        ranks = config.cluster.ranks_per_node or visible
        backend.check_world(World(local_size=ranks))
        if instance and visible < instance.ranks:
            raise UserError(
                f"torch sees {visible} devices; a {instance.name} has {instance.ranks}."
            )
        devices = OK, f"{ranks} x {device}"
    except UserError as error:
        devices = FAULT, str(error)

    is_neuron, has_accelerators = device == "neuron", device != "cpu"
    on_ec2 = instance or _read(SYSFS / "devices/virtual/dmi/id/sys_vendor") == "Amazon EC2"
    joins_nodes = nodes > 1 or (is_neuron and config.parallel.pp > 1)  # Neuron's P2P uses EFA
    needs_efa = joins_nodes and has_accelerators and bool(is_neuron or on_ec2)
    checks = {
        "versions": software(),
        "devices": [devices],
        "chips": neuron_chips(instance) if is_neuron else [],
        "errors": neuron_errors() if is_neuron else [],
        "efa": efa(needs_efa) if has_accelerators else [],
        "limits": limits(ranks * nodes, needs_efa),
        "cache": neuron_cache(nodes) if is_neuron else disk(cache_root(), nodes),
        "disk": disk(config.run_dir, nodes),
    }
    for check, verdicts in checks.items():
        try:
            findings.extend(Finding(name, check, *verdict) for verdict in verdicts)
        except (OSError, ValueError, KeyError) as error:  # a tool is missing, or talks nonsense
            detail = f"The check failed: {type(error).__name__}: {error}"
            findings.append(Finding(name, check, WARNING, detail))
    return Node(name, device, ranks, has_accelerators, findings)


def versions(packages: Sequence[str] = _PACKAGES) -> dict[str, str]:
    """Of those that are installed."""
    found = {"python": platform.python_version()}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def software() -> Verdicts:
    found = versions()
    for driver in ("neuron", "nvidia", "efa"):
        found[f"{driver} driver"] = _read(SYSFS / "module" / driver / "version")
    yield OK, ", ".join(f"{name} {version}" for name, version in found.items() if version)


def neuron_chips(instance: Instance | None) -> Verdicts:
    try:
        text = subprocess.check_output(**tool("neuron-ls", "--json-output"), timeout=_TOOL_SECONDS)
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        yield FAULT, f"neuron-ls failed: {error} {error.output or ''}".strip()
        return
    chips = {chip["neuron_device"]: chip for chip in json.loads(text) or ()}
    cores = sum(len(chip["neuroncore_ids"]) for chip in chips.values())
    memory = sum(chip["memory_size"] for chip in chips.values()) / GIB
    yield OK, f"{len(chips)} chips, {cores} logical cores, {memory:.0f} GiB"
    if instance and (absent := range(instance.chips) - chips.keys()):
        yield FAULT, f"A {instance.name} has {instance.chips} chips. Missing: {sorted(absent)}."
    for index, chip in chips.items():
        if holders := [process["pid"] for process in chip.get("neuron_processes") or ()]:
            yield FAULT, f"chip {index} is held by the processes {holders}"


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
            if count := max(int(_read(chip / place / counter) or 0) for place in _ECC_PLACES):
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


def limits(ranks: int, pins_memory: bool) -> Verdicts:
    locked, files = (
        resource.getrlimit(limit)[0] for limit in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE)
    )
    yield OK, f"{files:,} open files; {psutil.virtual_memory().total / GIB:.0f} GiB of memory"
    if pins_memory and locked != resource.RLIM_INFINITY:
        yield WARNING, f"EFA needs locked memory, limited to {locked:,} bytes: ulimit -l unlimited"
    if 0 <= files < (wanted := 256 + 4 * ranks):  # rank 0 holds sockets to every other
        yield WARNING, f"{ranks} ranks need about {wanted:,} open files: ulimit -n {wanted}"


def neuron_cache(nodes: int) -> Verdicts:
    yield from disk(Path(os.environ[NEFF_CACHE]), nodes)
    locks = Path(os.environ.get("TORCH_NEURONX_NEFF_LOCAL_CACHE_DIR", "/tmp/local_cache"))
    if (kind := _filesystem(locks)) in _SHARED_FILESYSTEMS:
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
