"""Matmuls in FP8, with one scale per tensor taken from the steps before (delayed scaling).

A scale known in advance lets one pass make a tensor, cast it and measure it, and is the same on
every layout. torchao scales from the tensor at hand, which is neither.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .base import Model
from .kernels.casts import make_in_fp8
from .linear import linear_groups, train_through
from .loss import Head
from .matmul import WEIGHT, Matmul, Operand

_FORMATS = (torch.float8_e4m3fn, torch.float8_e4m3fn, torch.float8_e5m2)  # by role
_FIRST_RANGES = (64.0, 2.0, 256.0)  # where calibration begins
# Over the expected range. A gradient can leap tenfold in a step, and e5m2 has range to spare.
HEADROOMS = (2.0, 2.0, 16.0)


class Fp8Matmul(Matmul):
    alignment = 16  # of every dimension

    def __init__(self, device: torch.device) -> None:
        self.ranges = torch.tensor(_FIRST_RANGES, device=device)  # the largest magnitudes expected
        # Its gradient reports those that were met: once, whatever is recomputed.
        self.probe = torch.zeros(3, device=device, requires_grad=True)

    def cast(
        self,
        parts: Sequence[Tensor],
        role: int,
        rows: bool = True,
        columns: bool = True,
        making: str = "join",
    ) -> Operand:
        unit = HEADROOMS[role] * self.ranges[role] / torch.finfo(_FORMATS[role]).max
        unit = unit.log2().ceil().exp2()  # a power of two, so that scaling itself rounds nothing
        small = make_in_fp8(making, list(parts), unit, _FORMATS[role], rows, columns)
        return Operand(small[0], small[1], unit, small[2])

    def cast_master(self, master: Tensor, dtype: torch.dtype) -> Operand:
        return self.cast([master], WEIGHT)

    def report(self, *by_role: Any) -> Tensor:
        return torch.stack([operand.largest for operand in by_role])


def convert_to_fp8(model: Model, device: torch.device) -> list[Fp8Matmul]:
    """The blocks' linear layers and our own head. Adapters and experts are left as they are."""
    matmuls = []
    for group in linear_groups(model):
        matmuls.append(Fp8Matmul(device))
        train_through(matmuls[-1], group)
    for module in model.modules():
        if isinstance(module, Head):
            matmuls.append(Fp8Matmul(device))
            module.matmul = matmuls[-1]
            module.logits_per_chunk *= 2  # each chunk costs a pass over the weight's gradient
    return matmuls
