"""A whole SwiGLU layer as one operation, so that its largest tensors are each written once.

In FP8 the activation and its gradient never exist in a wider type.
"""

from typing import Any

import torch
from torch import Tensor

from .linear import matmul_of, restore, save, weights_of
from .matmul import GRADIENT, INPUT, Matmul


def fused_swiglu(x: Tensor, gate: Any, up: Any, down: Any) -> Any:
    """The layers have no bias."""
    widen, narrow = matmul_of(gate), matmul_of(down)
    weights = *weights_of(down), *weights_of(gate, up)
    return _SwiGLU.apply(widen, narrow, x, widen.probe, narrow.probe, *weights)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        up: Matmul,
        down: Matmul,
        x: Tensor,
        up_probe: Tensor | None,
        down_probe: Tensor | None,
        *weights: Tensor,
    ) -> Tensor:
        operand = up.cast([x], INPUT)
        gate_up = up.forward(operand, weights[1:])
        active = down.cast([gate_up], INPUT, making="swiglu")
        ctx.up, ctx.down = up, down
        save(ctx, [operand, active], [gate_up, *weights])
        return down.forward(active, weights[:1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (operand, active), (gate_up, *weights) = restore(ctx)
        up, down = ctx.up, ctx.down
        is_trained = any(ctx.needs_input_grad[5:])
        grad = down.cast(grads, GRADIENT)
        grad_active, down_report, *of_down = down.backward(grad, active, weights[:1], is_trained)
        grad = up.cast([gate_up, grad_active], GRADIENT, making="swiglu_gradient")
        grad_x, up_report, *of_up = up.backward(grad, operand, weights[1:], is_trained)
        return None, None, grad_x, up_report, down_report, *of_down, *of_up
