"""What layers learn from one global batch for the next, apart from their weights.

A layer reports through the gradient of a buffer, which counts each micro-batch once. Every rank
keeps the table for all layers, those of other pipeline stages too.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..models.fp8 import HEADROOMS
from ..models.moe import Moe
from .mesh import Mesh
from .sharded import ShardedModel
from .shards import Shard

_RANGE_DECAY = 0.95  # a step; a spike is forgotten in a few dozen


class Statistic:
    def __init__(self, name: str, rows: Sequence[Tensor], mesh: Mesh) -> None:
        self.rows, self.world = list(rows), mesh.world
        ranks = mesh.layout.ranks
        self.state = {f"{name}.{index}": Shard.whole(row, ranks) for index, row in enumerate(rows)}

    def update(self, skip: Tensor) -> None:
        table = torch.stack(self.rows)
        torch._foreach_copy_(self.rows, torch.where(skip > 0, table, self._next(table)).unbind())

    def _next(self, table: Tensor) -> Tensor:
        raise NotImplementedError

    def metrics(self) -> dict[str, float]:
        return {}


class ExpertLoad(Statistic):
    def __init__(self, layers: Sequence[Moe], mesh: Mesh) -> None:
        super().__init__("expert_load", [layer.load for layer in layers], mesh)
        self.tallies = [layer.tally.requires_grad_() for layer in layers]

    def _next(self, table: Tensor) -> Tensor:
        counts = []
        for tally in self.tallies:
            counts.append(torch.zeros_like(tally) if tally.grad is None else tally.grad)
            tally.grad = None
        counts = self.world.sum(torch.stack(counts))
        return counts / counts.sum(1, keepdim=True).clamp(min=1)

    def metrics(self) -> dict[str, float]:
        """The busiest and the idlest expert of any layer. 1 is an even share."""
        table = torch.stack(self.rows).cpu() * len(self.rows[0])
        return {"expert_load_max": table.max().item(), "expert_load_min": table.min().item()}


class Fp8Ranges(Statistic):
    def __init__(self, matmuls: Sequence[Any], mesh: Mesh) -> None:
        super().__init__("fp8_ranges", [matmul.ranges for matmul in matmuls], mesh)
        self.met = torch.zeros(len(matmuls), 3, device=mesh.device)
        for matmul, row in zip(matmuls, self.met, strict=True):
            matmul.probe.register_post_accumulate_grad_hook(partial(_keep_max, row))

    def _next(self, table: Tensor) -> Tensor:
        met = self.world.max(self.met)
        usable = (met > 0) & met.isfinite()
        table = torch.where(usable, torch.maximum(met, table * _RANGE_DECAY), table)
        self.met.zero_()
        return table

    def calibrate(self) -> bool:
        """Takes the ranges just met. Says whether the last ones clipped, and so distorted them."""
        met, table = self.world.max(self.met), torch.stack(self.rows)
        met = torch.where((met > 0) & met.isfinite(), met, table)
        torch._foreach_copy_(self.rows, met.unbind())
        return bool((met > table.new_tensor(HEADROOMS) * table).any())


def _keep_max(largest: Tensor, probe: Tensor) -> None:
    assert probe.grad is not None
    largest.clamp_(min=probe.grad)
    probe.grad = None


def find_statistics(model: ShardedModel) -> list[Statistic]:
    mixtures = [module for module in model.module.modules() if isinstance(module, Moe)]
    found: list[Statistic] = [ExpertLoad(mixtures, model.mesh)] if mixtures else []
    return [*found, Fp8Ranges(model.fp8_matmuls, model.mesh)] if model.fp8_matmuls else found
