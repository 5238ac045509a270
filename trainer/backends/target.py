"""The cluster that a plan is for, with a backend that needs none of its devices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...common.units import GIB
from ...models.kernels.attention import reference_attention
from ...models.kernels.banded import banded_attention
from ..config import Config
from ..world import World
from .base import Backend
from .cpu import Cpu
from .cuda import Cuda
from .instances import Chip, Instance, expected_device, first_rank
from .neuron import Neuron
from .neuron_attention import flash_obstacle

_DEFAULT_INSTANCES = {"cpu": "cpu", "cuda": "p5.48xlarge"}


@dataclass(frozen=True)
class Target:
    instance: Instance | None  # None for nodes like this machine, on their CPUs
    world: World
    backend: Backend
    is_strict: bool = False  # a step must obey all of Trainium's rules

    def __str__(self) -> str:
        return f"{self.nodes} x {self.instance.name if self.instance else 'CPU node'}"

    @property
    def nodes(self) -> int:
        return self.world.size // self.world.local_size

    @property
    def memory_bytes(self) -> int:
        return self.backend.memory_bytes(self.world)

    def link(self, ranks: Sequence[int]) -> str:
        """The slowest kind of link between some ranks."""
        per_node = self.world.local_size
        if len({rank // per_node for rank in ranks}) > 1:
            return "network"
        per_chip = self.instance.chip.ranks if self.instance else per_node
        chips = {rank % per_node // per_chip for rank in ranks}
        return "between chips" if len(chips) > 1 else "within a chip"


def find_target(config: Config) -> Target:
    name = config.cluster.instance or _DEFAULT_INSTANCES.get(config.device, "trn2.48xlarge")
    device, instance = expected_device(config.device, name)
    world = first_rank(config.cluster, instance, devices=1)
    if not instance:
        cpu, attention = Cpu(), partial(banded_attention, skips=False)  # a trace has no values
        cpu.kernels = replace(cpu.kernels, attention=attention)
        return Target(None, world, cpu)
    is_trainium = device == "neuron"
    backend = Neuron(instance.chip.name) if is_trainium else _AbsentGpu(instance.chip)
    on_a_gpu = _without_scores if config.compile else reference_attention  # which saves its mask
    attention = _like_trainium if is_trainium else on_a_gpu
    backend.kernels = replace(backend.kernels, attention=attention)
    return Target(instance, world, backend, is_strict=is_trainium)


class _AbsentGpu(Cuda):
    def __init__(self, chip: Chip) -> None:
        self.chip = chip

    def memory_bytes(self, world: World) -> int:
        return self.chip.memory_gib * GIB

    def supports(self, option: str) -> bool:
        return True


def _without_scores(query: Tensor, key: Tensor, value: Tensor, starts: Tensor | None) -> Tensor:
    """A device's own kernel cannot be traced here. The CPU's flash kernel holds as much."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, True)[0]


def _like_trainium(query: Tensor, key: Tensor, value: Tensor, starts: Tensor | None) -> Tensor:
    takes_nki = starts is not None and not flash_obstacle(query.shape, key.shape, value.shape)
    return (_without_scores if takes_nki else reference_attention)(query, key, value, starts)
