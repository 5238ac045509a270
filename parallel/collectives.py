"""Differentiable collectives over dimension 0, on plain tensors, in eager and compiled code.

Each waits for its result: an `AsyncCollectiveTensor` that enters a compiled block loses its
gradient without an error.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_ops = torch.ops._c10d_functional
_BUCKET_ELEMENTS = 2**25


@dataclass(frozen=True)
class Group:
    """The ranks along one axis of the mesh. The default is a rank on its own."""

    name: str = ""
    size: int = 1
    rank: int = 0

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, concatenated."""
        return self._apply(_Gather, x)

    def scatter_sum(self, x: Tensor) -> Tensor:
        """This rank's slice of the sum of every rank's `x`."""
        return self._apply(_ScatterSum, x)

    def exchange(self, x: Tensor) -> Tensor:
        """Sends slice i of `x` to rank i, and concatenates what arrives."""
        return self._apply(_Exchange, x)

    def sum(self, x: Tensor) -> Tensor:
        """Not differentiable."""
        return self._reduce(x, "sum")

    def max(self, x: Tensor) -> Tensor:
        return self._reduce(x, "max")

    def _reduce(self, x: Tensor, how: str) -> Tensor:
        if self.size == 1:
            return x
        return _ops.wait_tensor(_ops.all_reduce(x.contiguous(), how, self.name))

    def sum_in_place(self, tensors: Sequence[Tensor]) -> None:
        """Sums many tensors in few collectives."""
        bucket, elements = [], 0
        for tensor in tensors if self.size > 1 else []:
            bucket.append(tensor)
            elements += tensor.numel()
            if elements and (elements >= _BUCKET_ELEMENTS or tensor is tensors[-1]):
                total = self.sum(torch.cat([member.flatten() for member in bucket]).float())
                for member, part in zip(
                    bucket, total.split([m.numel() for m in bucket]), strict=True
                ):
                    member.copy_(part.view_as(member))
                bucket, elements = [], 0

    def own_slice(self, x: Tensor) -> Tensor:
        """This rank's share of what every rank has."""
        return x.chunk(self.size)[self.rank]

    def _apply(self, function: Any, x: Tensor) -> Tensor:
        return x if self.size == 1 else function.apply(x, self.size, self.name)


def _gather(x: Tensor, size: int, name: str) -> Tensor:
    return _ops.wait_tensor(_ops.all_gather_into_tensor(x.contiguous(), size, name))


def _scatter_sum(x: Tensor, size: int, name: str) -> Tensor:
    return _ops.wait_tensor(_ops.reduce_scatter_tensor(x.contiguous(), "sum", size, name))


def _exchange(x: Tensor, size: int, name: str) -> Tensor:
    slices = [x.shape[0] // size] * size
    return _ops.wait_tensor(_ops.all_to_all_single(x.contiguous(), slices, slices, name))


def _differentiable(collective: Any, adjoint: Any) -> type[torch.autograd.Function]:
    class Collective(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, size: int, name: str) -> Tensor:
            ctx.size, ctx.group_name = size, name
            return collective(x, size, name)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
            return adjoint(grads[0], ctx.size, ctx.group_name), None, None

    return Collective


_Gather = _differentiable(_gather, _scatter_sum)
_ScatterSum = _differentiable(_scatter_sum, _gather)
_Exchange = _differentiable(_exchange, _exchange)
