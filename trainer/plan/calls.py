"""An operator call as the planner sees it, and the collective that it may be."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._ops import OpOverload

# By a part of the operator's name, without underscores. The first match counts.
_KINDS = {
    "allgather": "all-gather",
    "reducescatter": "reduce-scatter",
    "allreduce": "all-reduce",
    "alltoall": "all-to-all",
    "barrier": "barrier",
    "send": "send",
    "recv": "receive",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
}


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def bytes_sent(kind: str, size: float, ranks: int) -> float:
    """By one rank of a ring, which puts `size` bytes into the collective."""
    others = (ranks - 1) / ranks
    factors = {"all-gather": ranks - 1, "all-reduce": 2 * others, "barrier": 0}
    return size * (factors | {"reduce-scatter": others, "all-to-all": others}).get(kind, 1)


@dataclass(frozen=True)
class Collective:
    kind: str
    group: str
    ranks: list[int]
    inputs: list[Tensor]
    reduction: str | None


@dataclass(frozen=True)
class Issued:
    """What is kept of a collective. Two ranks agree if their records are equal."""

    axis: str
    kind: str
    size: int  # of its input, in bytes
    ranks: list[int] = field(compare=False)
    source: str = field(compare=False)

    def __str__(self) -> str:
        return f"{self.axis} {self.kind}" + f" of {self.size:,} bytes" * bool(self.size)


@dataclass
class Call:
    operator: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_compiled: bool

    @property
    def name(self) -> str:
        return self.operator._opname

    @cached_property
    def inputs(self) -> list[Tensor]:
        return tensors_in([self.args, *self.kwargs.values()])

    @cached_property
    def named(self) -> dict[str, Any]:
        names = (argument.name for argument in self.operator._schema.arguments)
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    @cached_property
    def collective(self) -> Collective | None:
        if "c10d" not in self.operator.namespace:
            return None
        plain, named = self.name.replace("_", ""), self.named
        kind = next((kind for part, kind in _KINDS.items() if part in plain), None)
        if kind is None:
            return None
        group = named.get("group_name") or dist.ProcessGroup.unbox(named["process_group"])
        if isinstance(group, str):
            group = dist.distributed_c10d._resolve_process_group(group)  # pyright: ignore
        sent = [value for name, value in named.items() if name.startswith("input")]
        reduction = named.get("reduce_op")
        if isinstance(reduction, torch.ScriptObject):
            reduction = dist.ReduceOp.RedOpType(reduction.op()).name  # pyright: ignore
        return Collective(
            kind,
            group.group_name,
            dist.get_process_group_ranks(group),
            tensors_in(sent) or self.inputs,
            reduction and reduction.upper(),
        )
