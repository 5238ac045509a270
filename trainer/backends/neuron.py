"""AWS Trainium through TorchNeuron, the native PyTorch backend. Not yet run on hardware."""

import os
from dataclasses import dataclass
from importlib import import_module, metadata

import torch

from ...common.errors import UserError
from ...models.kernels.choice import Kernels
from ..world import World
from .base import GIB, Backend


@dataclass(frozen=True)
class Chip:
    memory_gib: int
    bf16_tflops: int
    physical_cores: int = 8


CHIPS = {"trn2": Chip(96, 667), "trn3": Chip(144, 671)}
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

    def __init__(self) -> None:
        _require_native_package()
        if not self.module.is_available():
            raise UserError(
                "device=neuron, but no Neuron device is visible. Check the driver with neuron-ls, "
                "or use device=cpu."
            )
        # Unlike the device's properties, this does not start the runtime.
        self.target: str = import_module("torch_neuronx.utils").get_platform_target()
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

    def start(self, world: World) -> torch.device:
        # The process group must come first: it picks this rank's core, then starts the runtime.
        self.join(world)
        self.module.set_device(world.local_rank)
        return torch.device("neuron", world.local_rank)

    def describe(self) -> str:
        return f"Trainium ({self.target})"

    def peak_flops(self) -> float | None:
        return self.chip.bf16_tflops * 1e12 / self.ranks_per_chip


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
