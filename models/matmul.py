"""The three products of a linear layer: its output, and the gradients of its input and weight."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .kernels.casts import make
from .kernels.products import add_product, product

INPUT, WEIGHT, GRADIENT = range(3)  # the roles of a matrix


@dataclass(frozen=True)
class Operand:
    """A matrix as a matmul takes it. In FP8 the transpose is a copy, and either may be left out."""

    rows: Any
    columns: Tensor
    unit: Tensor | None = None  # in FP8, what 1 stands for
    largest: Tensor | None = None  # in FP8, the largest magnitude before the cast

    def transposed(self) -> "Operand":
        return Operand(self.columns, self.rows, self.unit, self.largest)


def multiply(left: Operand, right: Operand) -> Tensor:
    return product(left.rows, right.columns, left.unit, right.unit)


class Resident:
    """Joined weights that a rank holds whole. They bypass autograd: see `parallel/single.py`."""

    def __init__(self, master: Tensor) -> None:
        self.master, self.gradient = master, torch.empty_like(master)
        self.is_stale = torch.ones(1, dtype=torch.bool)  # the gradient; on the host
        self.working: Operand | None = None  # cast once for the whole step

    def add_to_gradient(self, left: Operand, right: Operand) -> None:
        factors = left.rows, right.columns, left.unit, right.unit
        add_product(self.gradient, self.is_stale, *factors)


class Matmul:
    """In the working precision. One serves all the layers that share an input."""

    alignment = 8  # rows of a weight; fast kernels want each output row to start on 16 bytes
    probe: Tensor | None = None  # its gradient is what `report` returns
    resident: Resident | None = None

    def cast(
        self,
        parts: Sequence[Tensor],
        role: int,
        rows: bool = True,
        columns: bool = True,
        making: str = "join",
    ) -> Operand:
        """`making` names how the matrix is made of its parts; see `kernels/casts.py`."""
        if making != "join":
            matrix = make(making, list(parts))
        else:
            matrix = parts[0] if len(parts) == 1 else torch.cat(list(parts))
        return Operand(matrix, matrix.t())

    def cast_master(self, master: Tensor, dtype: torch.dtype) -> Operand:
        return self.cast([master.to(dtype)], WEIGHT)

    def weight(self, weights: Sequence[Tensor], rows: bool = True, columns: bool = True) -> Operand:
        if self.resident is None:
            return self.cast(weights, WEIGHT, rows, columns)
        if self.resident.working is None:
            return self.cast([self.resident.master], WEIGHT, rows, columns)
        return self.resident.working

    def report(self, *by_role: Operand) -> Tensor | None:
        return None

    def forward(self, x: Operand, weights: Sequence[Tensor]) -> Tensor:
        if len(weights) > 1 and x.unit is None and len(x.rows) < x.rows.shape[1]:
            return torch.cat([x.rows @ weight.t() for weight in weights], 1)  # less to copy
        return multiply(x, self.weight(weights, columns=False).transposed())

    def backward(
        self, grad: Operand, x: Operand, weights: Sequence[Tensor], is_trained: bool
    ) -> tuple[Tensor | None, ...]:
        """The gradients of the input, the probe and each weight."""
        sizes = [len(weight) for weight in weights]
        if self.resident is None and grad.unit is None:
            # Part by part: the compiler would save the forward pass's join, undoing resharding.
            parts, report = grad.rows.split(sizes, dim=1), None
            grad_x = parts[0] @ weights[0]
            for part, weight in zip(parts[1:], weights[1:], strict=True):
                grad_x = grad_x.addmm_(part, weight)
        else:
            joined = self.weight(weights, rows=False)
            grad_x, report = multiply(grad, joined), self.report(x, joined, grad)
        if self.resident is not None:
            self.resident.add_to_gradient(grad.transposed(), x)
        elif is_trained:
            return grad_x, report, *multiply(grad.transposed(), x).split(sizes)
        return grad_x, report, *[None for _ in weights]


PLAIN = Matmul()
