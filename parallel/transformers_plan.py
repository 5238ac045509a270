"""Tensor parallelism for a `transformers` model, from the plan in its config.

That code knows nothing of sequence parallelism, so between the split layers every rank holds all
tokens. Each rank scores its own share of them, and every collective's backward is its adjoint.
So, as in `tensor.py`, losses add up over the group, as do the gradients of unsplit weights.
"""

from collections.abc import Callable

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..models.general import General
from ..models.wrapped import Wrapped
from .collectives import Group
from .tensor import split_columns, split_rows
from .wrapping import wrap_forward

_Forward = Callable[[Tensor], Tensor]


def apply_transformers_plan(model: Wrapped, mesh: DeviceMesh, group: Group) -> None:
    assert isinstance(model, General)  # no other wrapped model has sizes to split
    for path, style in model.planned_layers().items():
        layer = model.get_submodule(path)
        split, run = _STYLES[style]
        split(layer, mesh, group)
        if run:
            wrap_forward(layer, run, group)
    model.scored = slice(group.rank, None, group.size)
    wrap_forward(model.net.get_output_embeddings(), _on_positions, model.scored)


def _summed(group: Group, forward: _Forward, x: Tensor) -> Tensor:
    own = forward(x)
    return group.gather(group.scatter_sum(own.flatten())).view_as(own)


def _summed_from_whole(group: Group, forward: _Forward, x: Tensor) -> Tensor:
    return _summed(group, forward, x.chunk(group.size, -1)[group.rank])


def _gathered(group: Group, forward: _Forward, x: Tensor) -> Tensor:
    return group.gather(forward(x)[None]).movedim(0, -2).flatten(-2)


def _on_positions(positions: slice, forward: _Forward, hidden: Tensor) -> Tensor:
    return forward(hidden[:, positions])


_STYLES = {
    "colwise": (split_columns, None),
    "colwise_gather_output": (split_columns, _gathered),
    "rowwise": (split_rows, _summed),
    "rowwise_split_input": (split_rows, _summed_from_whole),
}
