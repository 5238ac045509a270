"""RMSNorm and RoPE with their gradients written out, so that most terms are added in place.

Autograd makes a new tensor for each term, which takes an eager CPU a tenth of its step.
"""

from typing import Any

import torch
from torch import Tensor


class InPlaceNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = length.square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """LayerNorm's fused kernel with a mean of zero, less its term for having removed one."""
        (x, weight, scale), (grad,) = ctx.saved_tensors, grads
        wanted = [True, ctx.needs_input_grad[1], False]
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return grad_x.add_((grad @ weight)[..., None] * scale / len(weight)), grad_weight, None


class InPlaceRotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.cos, ctx.sin = cos, sin
        return _turn(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _turn(grads[0], ctx.cos, ctx.sin, -1), None, None


def _turn(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    turned = x * torch.cat([cos, cos], -1)
    (first, second), (new_first, new_second) = x.chunk(2, -1), turned.chunk(2, -1)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return turned
