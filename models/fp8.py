"""Matmuls in FP8, with one scale per tensor taken from the steps before (delayed scaling).

A scale known in advance lets one pass make a tensor, cast it and measure it, and is the same on
every layout. torchao scales from the tensor at hand, which is neither.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .base import Model
from .kernels.casts import cast_to_fp8
from .layers import SwiGLU
from .linear import Projected, linear_groups, saved_of, train_through, weights_of
from .loss import Head
from .matmul import GRADIENT, INPUT, WEIGHT, Matmul, Operand

_FORMATS = (torch.float8_e4m3fn, torch.float8_e4m3fn, torch.float8_e5m2)  # by role
_FIRST_RANGES = (64.0, 2.0, 256.0)  # generous, for the one step that has no history
_HEADROOM = 2.0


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
        # A power of two, so that scaling itself rounds nothing.
        unit = (
            (_HEADROOM * self.ranges[role] / torch.finfo(_FORMATS[role]).max).log2().ceil().exp2()
        )
        small = cast_to_fp8(making, list(parts), unit, _FORMATS[role], rows, columns)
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
        elif type(module) is SwiGLU and all(
            isinstance(layer, Projected) and layer.bias is None for layer in module.children()
        ):
            module.__class__ = _Fp8SwiGLU
    return matmuls


class _Fp8SwiGLU(SwiGLU):
    """The activation and its gradient, a block's largest tensors, exist only in FP8."""

    def forward(self, x: Tensor) -> Any:
        if not x.requires_grad:
            return super().forward(x)
        up, down = self.up_proj.matmul, self.down_proj.matmul
        weights = *weights_of(self.down_proj), *weights_of(self.gate_proj, self.up_proj)
        return _FeedForward.apply(up, down, x, up.probe, down.probe, *weights)  # pyright: ignore


class _FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        up: Fp8Matmul,
        down: Fp8Matmul,
        x: Tensor,
        up_probe: Tensor,
        down_probe: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        small_x = up.cast([x], INPUT)
        gate_up = up.forward(small_x, weights[1:])
        active = down.cast([gate_up], INPUT, making="swiglu")
        ctx.up, ctx.down = up, down
        ctx.save_for_backward(*saved_of(small_x), *saved_of(active), gate_up, *weights)
        return down.forward(active, weights[:1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, up, down = ctx.saved_tensors, ctx.up, ctx.down
        small_x, active, gate_up = Operand(*saved[:4]), Operand(*saved[4:8]), saved[8]
        is_trained = any(ctx.needs_input_grad[5:])
        grad = down.cast(grads, GRADIENT)
        grad_active, down_report, *of_down = down.backward(grad, active, saved[9:10], is_trained)
        grad = up.cast([gate_up, grad_active], GRADIENT, making="swiglu_gradient")
        grad_x, up_report, *of_up = up.backward(grad, small_x, saved[10:], is_trained)
        return None, None, grad_x, up_report, down_report, *of_down, *of_up
