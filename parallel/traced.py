"""FSDP as part of the graph (SimpleFSDP): reading a weight gathers it.

The compiler sees each block's collectives beside its compute and can overlap them. Weights are
cut exactly as FSDP2 cuts them, and rest as plain tensors.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import (
    checkpoint,
)

from ..models.base import Model
from .collectives import Group
from .fsdp import fsdp_axis
from .mesh import Mesh
from .recompute import never_save
from .shards import Shard, chunk_bounds, locate, pad_to
from .working import derive_working_weight, own_parameters


def apply_traced_fsdp(
    model: Model, mesh: Mesh, dtype: torch.dtype, reshard: bool
) -> dict[int, Shard]:
    """Returns where each new parameter lies, by its `id`."""
    cut: dict[nn.Parameter, Shard] = {}
    for module, name, whole in own_parameters(model):
        axis = fsdp_axis(module, mesh)
        group, split = mesh.group(axis), locate(whole, mesh.layout.ranks // mesh.layout.pp)
        rows = len(split.local)
        if whole not in cut:
            start, length = chunk_bounds(rows, group.size, group.rank)
            piece = nn.Parameter(split.local[start : start + length].clone(), whole.requires_grad)
            offset = (split.offset[0] + start, *split.offset[1:])
            splits = (*split.splits, (axis, 0))
            cut[whole] = Shard(piece, split.shape, offset, split.copies // group.size, splits)
        module._parameters[name] = cut[whole].tensor  # pyright: ignore[reportArgumentType]
        gather = _gather_again_in_backward if reshard else _gather
        derive_working_weight(module, name, partial(gather, group, rows, dtype))
    return {id(shard.tensor): shard for shard in cut.values()}


def _gather(group: Group, rows: int, dtype: torch.dtype, piece: Tensor) -> Any:
    return _GatherWeight.apply(piece, group, rows, dtype)


def _gather_again_in_backward(group: Group, rows: int, dtype: torch.dtype, piece: Tensor) -> Any:
    gather = partial(_gather, group, rows, dtype)
    if not torch.compiler.is_compiling():  # the embedding and the head keep no weight for backward
        return gather(piece)
    return checkpoint(gather, piece, use_reentrant=False, context_fn=never_save)


class _GatherWeight(torch.autograd.Function):
    """Gathers in the working precision, and reduces gradients in fp32."""

    @staticmethod
    def forward(ctx: Any, piece: Tensor, group: Group, rows: int, dtype: torch.dtype) -> Tensor:
        ctx.group, ctx.own_rows, ctx.padded = group, len(piece), -(-rows // group.size)
        return group.gather(pad_to(piece.to(dtype), 0, ctx.padded))[:rows]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        padded = pad_to(grads[0].float(), 0, ctx.padded * ctx.group.size)
        return ctx.group.scatter_sum(padded)[: ctx.own_rows], None, None, None
