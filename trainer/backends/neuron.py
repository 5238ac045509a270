"""AWS Trainium through TorchNeuron, the native PyTorch backend. Not yet run on hardware."""

import os
from dataclasses import dataclass
from importlib import import_module, metadata

import torch

from ...common.errors import UserError
from ...models.kernels.choice import Kernels
from ...parallel.layout import Layout
from ..world import World
from .base import GIB, Backend
from .topology import CHIPS_PER_NODE, paired_order, unlinked_group


@dataclass(frozen=True)
class Chip:
    memory_gib: int
    bf16_tflops: int
    torus: bool  # otherwise a switch links every chip to every other
    physical_cores: int = 8


CHIPS = {"trn2": Chip(96, 667, torus=True), "trn3": Chip(144, 671, torus=False)}
_INSTALL = (
    "With Python 3.12+ and torch 2.13 or 2.14, run: pip install '.[neuron]' --extra-index-url "
    "https://pip.repos.neuron.amazonaws.com (or use the Neuron AMI, or device=cpu)."
)


class Neuron(Backend):
    name = "neuron"
    process_group = "neuron:neuron,cpu:gloo"  # checkpoints and agreement need a host backend
    compile_backend = "neuron"
    kernels = Kernels(logits_per_chunk=2**26)
    micro_batch_tokens = 8192
    gates_on_device = False

    def __init__(self, target: str | None = None) -> None:
        """This node's device. A named one ("trn2") needs no hardware or package until `start`."""
        self.target = target or _installed_target()
        if self.target[:4] not in CHIPS:
            raise UserError(
                f"This is a {self.target} device, and native PyTorch runs on Trn2 and Trn3 only. "
                "Use one of those instances, or AWS's XLA-based NxD Training on this one."
            )
        self.chip = CHIPS[self.target[:4]]
        cores_per_rank = int(os.environ.get("NEURON_LOGICAL_NC_CONFIG", "2"))
        self.ranks_per_chip = self.chip.physical_cores // cores_per_rank

    def memory_bytes(self, world: World) -> int:
        return self.chip.memory_gib * GIB // self.ranks_per_chip

    def default_tp(self, parameters: int) -> int:
        """One chip's ranks share a large model, as in AWS's recipes."""
        return 4 if parameters > 4e9 else 1

    def rank_order(self, layout: Layout) -> list[int] | None:
        """In rank order, TP across two chips would leave FSDP's groups on every other chip."""
        per_chip = self.ranks_per_chip
        whole_nodes = layout.ranks % (CHIPS_PER_NODE * per_chip) == 0
        if self.chip.torus and whole_nodes and layout.tp == 2 * per_chip:
            return paired_order(layout.ranks, per_chip)
        return None

    def check_layout(self, layout: Layout) -> None:
        if layout.cp not in (1, 2, 4, 8, 16) and layout.cp % 32:
            raise UserError(
                f"parallel.cp={layout.cp} needs an all-to-all, which Trainium runs on 2, 4, 8, 16 "
                "or a multiple of 32 ranks. Use one of those."
            )
        order = self.rank_order(layout) or range(layout.ranks)
        if self.chip.torus and (found := unlinked_group(layout, order, self.ranks_per_chip)):
            purpose, chips = found
            raise UserError(
                f"Trainium cannot form {layout}: one {purpose} group would be on chips "
                f"{', '.join(map(str, chips))}, which are not linked to each other. Use "
                "parallel.tp of 1 or 4, and make each other degree span one chip, a row of four "
                "chips or whole nodes."
            )

    def layout_warning(self, layout: Layout) -> str | None:
        """None for the shapes that AWS has checked or recommends."""
        per_node = CHIPS_PER_NODE * self.ranks_per_chip
        fills_nodes = layout.fsdp_ranks * layout.tp % per_node == 0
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

    def describe(self) -> str:
        return f"Trainium ({self.target})"

    def peak_flops(self) -> float | None:
        return self.chip.bf16_tflops * 1e12 / self.ranks_per_chip


def _installed_target() -> str:
    _require_native_package()
    if not torch.get_device_module("neuron").is_available():
        raise UserError(
            "device=neuron, but no Neuron device is visible. Check the driver with neuron-ls, "
            "or use device=cpu."
        )
    # Unlike the device's properties, this does not start the runtime.
    return import_module("torch_neuronx.utils").get_platform_target()


def _require_native_package() -> None:
    if torch._C._get_privateuse1_backend_name() == "neuron":
        return
    try:
        version = metadata.version("torch-neuronx")
    except metadata.PackageNotFoundError:
        raise UserError(
            f"device=neuron needs torch-neuronx, which is missing. {_INSTALL}"
        ) from None
    release = tuple(int(part) for part in version.split(".")[:2])
    if release < (1, 13):
        problem = "is PyPI's empty placeholder"
    elif release < (2, 10):
        problem = "is the XLA-based product, not native PyTorch"
    else:
        problem = (
            f"did not load with torch {torch.__version__} (python -m torch_neuronx.collect_env)"
        )
    raise UserError(f"torch-neuronx {version} {problem}. Uninstall it. {_INSTALL}")
