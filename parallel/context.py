"""Context parallelism: each rank holds a slice of the tokens, except while they attend.

Around attention, an all-to-all trades a slice of the tokens for a slice of the heads (Ulysses).
Every rank then sees whole sequences, so causal work is equal, documents need no special case, and
the device's own attention kernel runs unchanged.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..models.layers import Attend
from .collectives import Group
from .wrapping import wrap_forward


def apply_context_parallel(model: nn.Module, group: Group) -> None:
    for module in list(model.modules()):
        if isinstance(module, Attend):
            wrap_forward(module, _on_some_heads, group)
        for path, style in getattr(module, "tp_plan", {}).items():
            child = module.get_submodule(path)
            if style == "embedding":
                wrap_forward(child, _on_own_ids, group)
            elif style == "head":
                wrap_forward(child, _on_own_targets, group)


def _on_own_ids(group: Group, forward: Callable[..., Tensor], ids: Tensor) -> Tensor:
    return forward(group.own_slice(ids))


def _on_own_targets(
    group: Group, forward: Callable[..., Tensor], hidden: Tensor, targets: Tensor, *rest: Any
) -> Tensor:
    return forward(hidden, group.own_slice(targets), *rest)


def _on_some_heads(
    group: Group,
    attend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *rest: Any,
) -> Tensor:
    copies = (
        math.lcm(key.shape[1], group.size) // key.shape[1]
    )  # so that every rank gets a key head
    key, value = (x[:, :, None].expand(-1, -1, copies, -1).flatten(1, 2) for x in (key, value))
    by_rank = [x.unflatten(1, (group.size, -1)).transpose(0, 1) for x in (query, key, value)]
    received = group.exchange(torch.cat(by_rank, dim=2).flatten(0, 1))
    mixed = attend(*received.split([x.shape[2] for x in by_rank], dim=1), *rest)
    return group.exchange(mixed).unflatten(0, (group.size, -1)).transpose(0, 1).flatten(1, 2)
