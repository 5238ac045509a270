"""Tensor parallelism with sequence parallelism, from the `tp_plan` that layers declare.

A plan maps a child's name to one of:

- `column`, `row`: a linear layer split by outputs or by inputs. Their parent sees all tokens and
  returns a partial sum; between such parents, each rank holds a slice of the tokens.
- `embedding`, `head`: split by vocabulary, unevenly if need be.

Weights are DTensors, but layers compute on their local parts, which avoids DTensor's cost per op.
A weight that is not split gets a partial gradient, to be summed over the group once a step.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.functional import embedding

from ..models.loss import Head
from .collectives import Group
from .shards import chunk_bounds
from .working import derive_working_weight
from .wrapping import wrap_forward


def apply_tensor_parallel(model: nn.Module, mesh: DeviceMesh, group: Group) -> None:
    for parent in list(model.modules()):
        plan: dict[str, str] = getattr(parent, "tp_plan", {})
        for path, style in plan.items():
            _STYLES[style](parent.get_submodule(path), mesh, group)
        if "column" in plan.values():
            wrap_forward(parent, _on_all_tokens, group)


def split_parameter(module: nn.Module, name: str, dims: int | list[int], mesh: DeviceMesh) -> None:
    """Splits one of `dims` over each axis of `mesh`, if the module has that parameter."""
    whole = module._parameters.get(name)
    if whole is None:
        return
    dims, local = [dims] if isinstance(dims, int) else dims, whole.detach()
    for axis, dim in enumerate(dims):
        bounds = chunk_bounds(whole.shape[dim], mesh.size(axis), mesh.get_local_rank(axis))
        local = local.narrow(dim, *bounds)
    placements = [Shard(dim) for dim in dims]
    split = DTensor.from_local(
        local.contiguous(), mesh, placements, shape=whole.shape, stride=whole.stride()
    )
    module._parameters[name] = nn.Parameter(split, whole.requires_grad)
    derive_working_weight(module, name, _to_local)


def _to_local(weight: Any) -> Tensor:
    return weight.to_local() if isinstance(weight, DTensor) else weight


def _on_all_tokens(group: Group, forward: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
    return group.scatter_sum(forward(group.gather(x), *rest))


def split_columns(layer: nn.Module, mesh: DeviceMesh, group: Group) -> None:
    for name in ("weight", "bias", "lora_B"):
        split_parameter(layer, name, 0, mesh)


def split_rows(layer: nn.Module, mesh: DeviceMesh, group: Group) -> None:
    for name in ("weight", "lora_A"):
        split_parameter(layer, name, 1, mesh)
    if layer._parameters.get("bias") is not None:  # every rank adds it to its partial sum
        derive_working_weight(layer, "bias", partial(torch.div, other=group.size))


def _embedding(table: Any, mesh: DeviceMesh, group: Group) -> None:
    first, count = chunk_bounds(table.num_embeddings, group.size, group.rank)
    split_parameter(table, "weight", 0, mesh)

    def look_up(_whole_look_up: object, ids: Tensor) -> Tensor:
        own = ids - first
        rows = embedding(own.clamp(0, count - 1), table.weight)
        return group.scatter_sum(rows * ((own >= 0) & (own < count))[:, None])

    wrap_forward(table, look_up)


def _head(head: Any, mesh: DeviceMesh, group: Group) -> None:
    assert isinstance(head, Head)
    split_parameter(head, "weight", 0, mesh)
    own = chunk_bounds(head.vocab_size, group.size, group.rank)
    head.chunk_loss.first_id, head.chunk_loss.count = own
    head.chunk_loss.merge = lambda part: group.gather(part[None]).logsumexp(0)
    head.logits_per_chunk *= group.size
    wrap_forward(head, lambda forward, hidden, *rest: forward(group.gather(hidden), *rest))


_STYLES = {"column": split_columns, "row": split_rows, "embedding": _embedding, "head": _head}
