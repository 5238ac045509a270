"""Matmuls in FP8, with one scale per tensor taken from the steps before (delayed scaling).

A scale known in advance lets the compiler fuse each cast into the kernel that makes the tensor,
and is the same on every layout. torchao scales from the tensor at hand, which is neither.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .base import Model
from .linear import project

ALIGNMENT = 16  # of every dimension
_FORMATS = (torch.float8_e4m3fn, torch.float8_e4m3fn, torch.float8_e5m2)
_FIRST_RANGES = (64.0, 2.0, 256.0)  # generous, for the one step that has no history
_HEADROOM = 2.0


class Fp8Linear(nn.Linear):
    """Layers that share an input run as one matmul, under the first one's ranges."""

    ranges: Tensor  # the largest magnitude expected of the input, the weight and the gradient
    probe: Tensor  # its gradient reports those that were met: once, whatever is recomputed

    def forward(self, input: Tensor) -> Tensor:
        if not input.requires_grad:  # evaluation sees the model as it will be exported
            return super().forward(input)
        return project(input.flatten(0, -2), self)[0].unflatten(0, input.shape[:-1])

    def fused_matmul(self, x: Tensor, weights: Sequence[Tensor]) -> Any:
        return _Fp8Matmul.apply(x, self.ranges, self.probe, *weights)


def fp8_candidates(model: Model) -> list[nn.Linear]:
    """The blocks' linear layers. The head, adapters and experts stay in the working precision."""
    return [
        layer
        for block in model.blocks()
        for name, layer in block.named_modules()
        if type(layer) is nn.Linear and not name.endswith(("gate", "router"))
    ]


def convert_to_fp8(model: Model) -> None:
    for layer in fp8_candidates(model):
        layer.__class__ = Fp8Linear
        layer.register_buffer("ranges", torch.tensor(_FIRST_RANGES), persistent=False)
        layer.register_buffer("probe", torch.zeros(3), persistent=False)


def _scale(ranges: Tensor, role: int) -> Tensor:
    """A power of two, so that scaling itself rounds nothing."""
    return (torch.finfo(_FORMATS[role]).max / (_HEADROOM * ranges[role])).log2().floor().exp2()


def _quantize(tensor: Tensor, ranges: Tensor, role: int) -> Tensor:
    limit = torch.finfo(_FORMATS[role]).max
    return (tensor.float() * _scale(ranges, role)).clamp(-limit, limit).to(_FORMATS[role])


def _matmul(
    left: Tensor, right: Tensor, ranges: Tensor, roles: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    """`left @ right.T`. The kernel needs both contiguous along the summed dimension."""
    left_unit, right_unit = (1 / _scale(ranges, role) for role in roles)
    return torch._scaled_mm(
        left.contiguous(), right.contiguous().T, left_unit, right_unit, out_dtype=dtype
    )


_INPUT, _WEIGHT, _GRADIENT = range(3)


class _Fp8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranges: Tensor, probe: Tensor, *weights: Tensor) -> Tensor:
        weight, small_x = torch.cat(weights), _quantize(x, ranges, _INPUT)
        largest = torch.stack([x.abs().amax(), weight.abs().amax()]).float()
        ctx.save_for_backward(small_x, ranges, largest, *weights)
        small_weight = _quantize(weight, ranges, _WEIGHT)
        return _matmul(small_x, small_weight, ranges, (_INPUT, _WEIGHT), x.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = grads
        small_x, ranges, largest, *weights = ctx.saved_tensors
        small_grad = _quantize(grad, ranges, _GRADIENT)
        # Cast again: keeping the forward pass's copy would undo FSDP's resharding.
        transposed = _quantize(torch.cat([weight.T for weight in weights], 1), ranges, _WEIGHT)
        grad_x = _matmul(small_grad, transposed, ranges, (_GRADIENT, _WEIGHT), grad.dtype)
        grad_weight = _matmul(small_grad.T, small_x.T, ranges, (_GRADIENT, _INPUT), grad.dtype)
        met = torch.cat([largest, grad.abs().amax().float()[None]])
        return grad_x, None, met, *grad_weight.split([len(weight) for weight in weights])
