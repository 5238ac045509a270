"""AWS Trainium through TorchNeuron, the native PyTorch backend. Not yet run on hardware."""

import logging
import os
from importlib import import_module, metadata
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.profiler import ProfilerActivity

from ...common.errors import UserError
from ...common.units import GIB
from ...models.kernels.choice import Kernels
from ...parallel.layout import Layout
from ..world import World
from .base import Backend
from .choice import COMPILE_ONLY, INSTALL_NEURON
from .instances import CHIPS
from .neuron_tools import Monitor
from .topology import CHIPS_PER_NODE, has_all_to_all, paired_order, unlinked_group

if TYPE_CHECKING:
    from ..setup import Setup

log = logging.getLogger("myelin")


class Neuron(Backend):
    name = "neuron"
    process_group = "neuron:neuron,cpu:gloo"  # checkpoints and agreement need a host backend
    compile_backend = "neuron"
    compiles_each_op = True
    kernels = Kernels(logits_per_chunk=2**26)
    micro_batch_tokens = 8192
    gates_on_device = False
    profile_viewer = "run neuron-explorer view -d {}"

    def __init__(self, chip: str | None = None) -> None:
        """This node's device. A named one ("trn2") needs no hardware or package until `start`."""
        self.chip = CHIPS[chip or _installed_chip()]
        splits_cores = not chip and os.environ.get("NEURON_LOGICAL_NC_CONFIG") == "1"
        self.ranks_per_chip = self.chip.ranks * (2 if splits_cores else 1)
        self._ranks_per_node = CHIPS_PER_NODE * self.ranks_per_chip
        self._is_torus = self.chip.name == "trn2"  # Trn3's chips meet in a switch

    def check_world(self, world: World) -> None:
        if not _computes():
            raise UserError(f"With {COMPILE_ONLY}=1 the device computes nothing. Unset it.")
        super().check_world(world)

    def memory_bytes(self, world: World) -> int:
        return self.chip.memory_gib * GIB // self.ranks_per_chip

    def default_tp(self, parameters: int) -> int:
        """One chip's ranks share a large model, as in AWS's recipes."""
        return 4 if parameters > 4e9 else 1

    def rank_order(self, layout: Layout) -> list[int] | None:
        """In rank order, TP across two chips would leave FSDP's groups on every other chip."""
        whole_nodes = layout.ranks % self._ranks_per_node == 0
        if self._is_torus and whole_nodes and layout.tp == 2 * self.ranks_per_chip:
            return paired_order(layout.ranks, self.ranks_per_chip)
        return None

    def check_layout(self, layout: Layout) -> None:
        if layout.cp > 1 and not has_all_to_all(layout.cp):
            raise UserError(
                f"parallel.cp={layout.cp} needs an all-to-all, which Trainium runs on 2, 4, 8, 16 "
                "or a multiple of 32 ranks. Use one of those."
            )
        order = self.rank_order(layout) or range(layout.ranks)
        if self._is_torus and (found := unlinked_group(layout, order, self.ranks_per_chip)):
            axis, chips = found
            raise UserError(
                f"Trainium cannot form {layout}: one {axis} group would be on chips "
                f"{', '.join(map(str, chips))}, which are not linked to each other. Use "
                "parallel.tp of 1 or 4, and make each other degree span one chip, a row of four "
                "chips or whole nodes."
            )

    def layout_warning(self, layout: Layout) -> str | None:
        """None for the shapes that AWS has checked or recommends."""
        fills_nodes = layout.fsdp_ranks * layout.tp % self._ranks_per_node == 0
        is_checked = layout.tp in (1, 4) or (layout.tp, layout.shard) == (8, 8)
        if layout.ranks <= self.ranks_per_chip or (
            is_checked and fills_nodes and layout.cp == layout.ep == 1
        ):
            return None
        return (
            f"AWS has published no check of {layout} on Trainium. If a collective fails with "
            "no_hier no_mesh, use FSDP over whole nodes with parallel.tp of 1 or 4."
        )

    def start(self, world: World) -> torch.device:
        # The process group must come first: it picks this rank's core, then starts the runtime.
        self.join(world)
        self.module.set_device(world.local_rank)
        return torch.device("neuron", world.local_rank)

    def prepare(
        self, setup: "Setup", isolates_documents: bool, world: World, device: torch.device
    ) -> None:
        from .neuron_attention import choose_attention

        if warning := self.layout_warning(setup.layout):
            log.warning(warning)
        has_kernel = choose_attention(setup, world, device, compares=_computes())
        if misfit := setup.misfit(world, masked=not has_kernel):
            raise UserError(
                f"Without its attention kernel, this run would build whole score matrices. {misfit}"
            )

    def describe(self) -> str:
        return f"Trainium ({self.chip.name})"

    def peak_flops(self) -> float | None:
        return self.chip.bf16_tflops * 1e12 / self.ranks_per_chip

    def cache_misses(self) -> int:
        metrics = import_module("torch_neuronx.metrics")
        return metrics.get_counter_value("CompilationCache.PersistentMisses") or 0

    def cpu_fallbacks(self) -> list[str]:
        return import_module("torch_neuronx").get_fallback_ops()

    def monitor(self) -> Monitor | None:
        try:
            return Monitor()
        except FileNotFoundError:
            log.warning("No device counters: neuron-monitor is missing. Install aws-neuronx-tools.")
            return None

    def profiler(self, folder: Path) -> torch.profiler.profile:
        profiling = import_module("torch_neuronx.profiling")
        config = profiling.NeuronConfig(
            modes=[profiling.ProfileMode.DEVICE, profiling.ProfileMode.RUNTIME],
            profile_output_dir=str(folder),
            correlate_device_time=True,
        )
        return torch.profiler.profile(
            activities=[ProfilerActivity.CPU, ProfilerActivity.PrivateUse1],
            experimental_config=config,
            on_trace_ready=profiling.NeuronProfiler(config).export_trace,
        )


def _computes() -> bool:
    return os.environ.get(COMPILE_ONLY) != "1"


def _installed_chip() -> str:
    _require_native_package()
    if _computes() and not torch.get_device_module("neuron").is_available():
        raise UserError(
            "device=neuron, but no Neuron device is visible. Check the driver with neuron-ls, "
            "or use device=cpu."
        )
    # Unlike the device's properties, this does not start the runtime. Inf2 reports trn1.
    target = import_module("torch_neuronx.utils").get_platform_target()
    if target not in CHIPS:
        found = "Trn1 or Inf2" if target == "trn1" else target
        raise UserError(
            f"This is a {found} device, and native PyTorch runs on Trn2 and Trn3 only. "
            "Use one of those instances, or AWS's XLA-based NxD Training on this one."
        )
    return target


def _require_native_package() -> None:
    if torch._C._get_privateuse1_backend_name() == "neuron":
        return
    try:
        version = metadata.version("torch-neuronx")
    except metadata.PackageNotFoundError:
        raise UserError(
            f"device=neuron needs torch-neuronx, which is missing. {INSTALL_NEURON}"
        ) from None
    release = tuple(int(part) for part in version.split(".")[:2])
    if release >= (2, 10):
        raise UserError(
            f"torch did not load torch-neuronx {version}. Unset TORCH_DEVICE_BACKEND_AUTOLOAD, and "
            "check the installation with python -m torch_neuronx.collect_env."
        )
    kind = "the XLA-based product" if release >= (1, 11) else "PyPI's empty placeholder"
    raise UserError(
        f"torch-neuronx {version} is {kind}, not native PyTorch. Uninstall it. {INSTALL_NEURON}"
    )
