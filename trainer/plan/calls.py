"""An operator call as the planner sees it, and the collective that it may be."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group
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
    def collective(self) -> str | None:
        """Its kind, if it is one. The properties below are for those."""
        plain = self.name.replace("_", "") if "c10d" in self.operator.namespace else ""
        return next((kind for part, kind in _KINDS.items() if part in plain), None)

    @property
    def group(self) -> Any:
        group = self.named.get("group_name") or dist.ProcessGroup.unbox(self.named["process_group"])
        return _resolve_process_group(group) if isinstance(group, str) else group  # pyright: ignore

    @property
    def sent(self) -> list[Tensor]:
        inputs = [value for name, value in self.named.items() if name.startswith("input")]
        return tensors_in(inputs) or self.inputs

    @property
    def reduction(self) -> str:
        how: Any = self.named.get("reduce_op", "sum")
        return how.upper() if isinstance(how, str) else dist.ReduceOp.RedOpType(how.op()).name
