"""Splits a mixture's experts: whole experts over `ep`, and each one's width over `tp`.

Ranks gather each other's tokens, run the experts that they hold, and scatter the sum back. The
shapes do not depend on routing, and no token is dropped.
"""

from collections.abc import Callable

from torch import Tensor, nn

from ..models.moe import Experts
from .collectives import Group
from .mesh import Mesh
from .tensor import split_parameter
from .wrapping import wrap_forward


def split_experts(model: nn.Module, mesh: Mesh) -> None:
    axes = tuple(axis for axis in ("ep", "tp") if mesh.sizes[axis] > 1)
    for experts in model.modules():
        if not isinstance(experts, Experts):
            continue
        for name, width_dim in experts.width_dims.items():
            dims = [0 if axis == "ep" else width_dim for axis in axes]
            split_parameter(experts, name, dims, mesh[axes])
        experts.first = mesh.group("ep").rank * experts.count // mesh.layout.ep
        for axis in axes:
            wrap_forward(experts, _on_all_tokens, mesh.group(axis))


def _on_all_tokens(group: Group, forward: Callable[..., Tensor], *per_token: Tensor) -> Tensor:
    return group.scatter_sum(forward(*(group.gather(tensor) for tensor in per_token)))
