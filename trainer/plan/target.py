"""The cluster that a plan is for, with the backend that would drive it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...common.errors import UserError
from ...common.units import GIB
from ...models.kernels.attention import reference_attention
from ..backends.base import Backend
from ..backends.cpu import Cpu
from ..backends.cuda import Cuda
from ..backends.instances import Chip, Instance, find_instance
from ..backends.neuron import Neuron
from ..config import Config
from ..world import World
from .rules import flash_obstacle

_DEFAULT_INSTANCES = {"cpu": "cpu", "cuda": "p5.48xlarge"}


@dataclass(frozen=True)
class Target:
    instance: Instance | None  # None for nodes like this machine, on their CPUs
    nodes: int
    ranks_per_node: int
    backend: Backend

    def __str__(self) -> str:
        return f"{self.nodes} x {self.instance.name if self.instance else 'CPU node'}"

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def is_trainium(self) -> bool:
        return isinstance(self.backend, Neuron)

    @property
    def memory_bytes(self) -> int:
        return self.backend.memory_bytes(self.world())

    def world(self, rank: int = 0) -> World:
        return World(rank, self.ranks, rank % self.ranks_per_node, self.ranks_per_node)

    def link(self, ranks: Sequence[int]) -> str:
        """The slowest kind of link between some ranks."""
        if len({rank // self.ranks_per_node for rank in ranks}) > 1:
            return "network"
        per_chip = self.instance.chip.ranks if self.instance else self.ranks_per_node
        chips = {rank % self.ranks_per_node // per_chip for rank in ranks}
        return "between chips" if len(chips) > 1 else "within a chip"


def find_target(config: Config) -> Target:
    cluster = config.cluster
    name = cluster.instance or _DEFAULT_INSTANCES.get(config.device, "trn2.48xlarge")
    instance = None if name == "cpu" else find_instance(name)
    device = instance.chip.device if instance else "cpu"
    if config.device not in ("auto", device):
        raise UserError(
            f"device={config.device} does not match cluster.instance={name}. Use device=auto."
        )
    if not instance:
        return Target(None, cluster.nodes, cluster.ranks_per_node or 1, Cpu())
    ranks_per_node = cluster.ranks_per_node or instance.ranks
    if ranks_per_node > instance.ranks:
        raise UserError(
            f"cluster.ranks_per_node={ranks_per_node}, but {instance.name} has {instance.ranks}."
        )
    if cluster.nodes > 1 and not instance.efa_gbit_per_s:
        raise UserError(
            f"cluster.nodes={cluster.nodes}, but {instance.name} has no network for training "
            "across nodes. Use a larger instance type."
        )
    chip = instance.chip
    backend = Neuron(chip.name) if device == "neuron" else _AbsentGpu(chip)
    attention = _like_trainium if device == "neuron" else _like_a_gpu
    backend.kernels = replace(backend.kernels, attention=attention)
    return Target(instance, cluster.nodes, ranks_per_node, backend)


class _AbsentGpu(Cuda):
    def __init__(self, chip: Chip) -> None:
        self.chip = chip

    def memory_bytes(self, world: World) -> int:
        return self.chip.memory_gib * GIB

    def supports(self, option: str) -> bool:
        return True


def _like_a_gpu(query: Tensor, key: Tensor, value: Tensor, starts: Tensor | None) -> Tensor:
    """A device's own kernel cannot be traced here. The CPU's flash kernel holds as much."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, True)[0]


def _like_trainium(query: Tensor, key: Tensor, value: Tensor, starts: Tensor | None) -> Tensor:
    takes_nki = starts is not None and not flash_obstacle(query, key, value, None, 0)
    return (_like_a_gpu if takes_nki else reference_attention)(query, key, value, starts)
