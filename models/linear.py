"""Projections that share an input run as one matmul, while their weights stay separate."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .base import Model
from .matmul import GRADIENT, INPUT, PLAIN, Matmul, Operand


def project(x: Tensor, *layers: Any) -> tuple[Tensor, ...]:
    """`layer(x)` for each layer, where `x` is [tokens, width]."""
    if not can_join(x, *layers):
        return tuple(layer(x) for layer in layers)
    matmul, weights = matmul_of(layers[0]), weights_of(*layers)
    joined: Any = _Projection.apply(matmul, x, matmul.probe, *weights)
    if layers[0].bias is not None:
        joined = joined + torch.cat([layer.bias for layer in layers])
    if len(layers) == 1:  # not a view, which the model could not change in place
        return (joined,)
    sizes = [len(weight) for weight in weights] or [layer.out_features for layer in layers]
    return joined.split(sizes, dim=1)


def can_join(x: Tensor, *layers: nn.Module) -> bool:
    """Without a gradient, joining the weights would cost as much as a generated token."""
    return x.requires_grad and all(isinstance(layer, nn.Linear) for layer in layers)


def matmul_of(layer: nn.Module) -> Matmul:
    return getattr(layer, "matmul", PLAIN)


def weights_of(*layers: Any) -> list[Tensor]:
    """Those that autograd is to follow: none, if they are resident."""
    is_resident = matmul_of(layers[0]).resident is not None
    return [] if is_resident else [layer.weight for layer in layers]


class Projected(nn.Linear):
    """A linear layer that trains through a `Matmul` of its own, or of its group."""

    matmul: Matmul

    def forward(self, input: Tensor) -> Tensor:
        if not input.requires_grad:  # evaluation sees the model as it will be exported
            return super().forward(input)
        return project(input.flatten(0, -2), self)[0].unflatten(0, input.shape[:-1])


def linear_groups(model: Model) -> list[list[nn.Linear]]:
    """The blocks' linear layers, with those together that their parent lists as `joined`."""
    groups = []
    for parent in (module for block in model.blocks() for module in block.modules()):
        layers = {
            name: child
            for name, child in parent.named_children()
            # A router's output is too narrow to gain, and its choices too sensitive.
            if type(child) in (nn.Linear, Projected) and name not in ("gate", "router")
        }
        joined = getattr(parent, "joined", ())
        if joined and all(name in layers for name in joined):
            groups.append([layers.pop(name) for name in joined])
        groups += [[layer] for layer in layers.values()]
    return groups


def train_through(matmul: Matmul, group: list[Any]) -> None:
    for layer in group:
        layer.__class__, layer.matmul = Projected, matmul


def save(ctx: Any, inputs: Sequence[Operand], tensors: Sequence[Tensor]) -> None:
    """Of each input, keeps what its weight's gradient needs."""
    ctx.input_count = len(inputs)
    ctx.save_for_backward(*(t for x in inputs for t in (x.columns, x.unit, x.largest)), *tensors)


def restore(ctx: Any) -> tuple[list[Operand], Sequence[Tensor]]:
    saved, end = ctx.saved_tensors, 3 * ctx.input_count
    return [Operand(None, *saved[at : at + 3]) for at in range(0, end, 3)], saved[end:]


class _Projection(torch.autograd.Function):
    """Saves the separate weights. Saving their concatenation would undo FSDP's resharding."""

    @staticmethod
    def forward(ctx: Any, matmul: Matmul, x: Tensor, probe: Any, *weights: Tensor) -> Tensor:
        operand = matmul.cast([x], INPUT)
        ctx.matmul = matmul
        save(ctx, [operand], weights)
        return matmul.forward(operand, weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        ((x,), weights), matmul = restore(ctx), ctx.matmul
        grad, is_trained = matmul.cast(grads, GRADIENT), any(ctx.needs_input_grad[3:])
        return None, *matmul.backward(grad, x, weights, is_trained)
