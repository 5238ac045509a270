"""Projections that share an input run as one matmul, while their weights stay separate."""

from typing import Any

import torch
from torch import Tensor, nn


def project(x: Tensor, *layers: nn.Module) -> tuple[Tensor, ...]:
    """`layer(x)` for each layer, where `x` is [tokens, width]."""
    # Without a gradient, joining the weights would cost as much as a generated token.
    if not (x.requires_grad and all(isinstance(layer, nn.Linear) for layer in layers)):
        return tuple(layer(x) for layer in layers)
    linears: Any = layers
    weights = [layer.weight for layer in linears]
    in_fp8 = hasattr(linears[0], "fused_matmul")
    fused: Any = (
        linears[0].fused_matmul(x, weights) if in_fp8 else _FusedProjection.apply(x, *weights)
    )
    if linears[0].bias is not None:
        fused = fused + torch.cat([layer.bias for layer in linears])
    return fused.split([weight.shape[0] for weight in weights], dim=1)


class _FusedProjection(torch.autograd.Function):
    """Saves the separate weights. Saving their concatenation would undo FSDP's resharding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, *weights)
        return x @ torch.cat(weights).T

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = grad_outputs
        x, *weights = ctx.saved_tensors
        sizes = [weight.shape[0] for weight in weights]
        parts = grad.split(sizes, dim=1)
        grad_x = parts[0] @ weights[0]
        for part, weight in zip(parts[1:], weights[1:], strict=True):
            grad_x = grad_x.addmm_(part, weight)
        if not any(ctx.needs_input_grad[1:]):
            return grad_x, *[None for _ in weights]
        return grad_x, *(grad.T @ x).split(sizes)
