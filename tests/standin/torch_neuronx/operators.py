"""Runs every operator on CPU aliases of its arguments."""

import os
from functools import partial

import torch
from torch.utils._pytree import tree_map

from . import metrics, runtime
from .storage import CPU_KEYS, follow, on_device, on_host

aten = torch.ops.aten
observers = []  # each is called with (operator, args, kwargs)

_TAKE_HOST_INDICES = {"aten::index", "aten::index_put_", "aten::_index_put_impl_"}
_VIEWS = (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Tensor,
    aten.set_.source_Storage,
)


def run(operator, *args, **kwargs):
    for observer in observers:
        observer(operator, args, kwargs)
    metrics.count_operator(operator, args)
    name = operator._schema.name
    if name == "aten::_fused_sgd_":
        raise NotImplementedError("Neuron has no fused SGD")
    if name == "aten::_fused_adamw_":  # Neuron's kernel takes these and ignores them
        kwargs = {key: v for key, v in kwargs.items() if key not in ("grad_scale", "found_inf")}
    aliases = {}

    def lower(value):
        if isinstance(value, torch.Tensor) and value.device.type == "neuron":
            host = on_host(value)
            aliases[id(host)] = host, value
            return host
        if isinstance(value, torch.Tensor) and value.dim() and name not in _TAKE_HOST_INDICES:
            raise RuntimeError(f"{operator}: expected all tensors on neuron, found {value.device}")
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def lift(value):
        if not isinstance(value, torch.Tensor):
            return value
        return aliases[id(value)][1] if id(value) in aliases else on_device(value)

    args, kwargs = tree_map(lower, (args, kwargs))
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    result = (_with_device_rng if is_random else _call)(operator, args, kwargs)
    if name == "aten::mm" and os.environ.get("STANDIN_BROKEN") == os.environ.get("RANK", "0"):
        result[-1, -1] += 1
    for host, tensor in aliases.values():
        if host.shape != tensor.shape or host.data_ptr() != tensor.data_ptr():
            follow(tensor, host)
    return tree_map(lift, result)


def _call(operator, args, kwargs):
    return operator(*args, **kwargs)


def _with_device_rng(operator, args, kwargs):
    host_state = torch.get_rng_state()
    torch.default_generator.manual_seed(hash(tuple(runtime.rng.tolist())) % 2**32)
    runtime.rng[1] += 4
    try:
        return operator(*args, **kwargs)
    finally:
        torch.set_rng_state(host_state)


def _copy(source, target, non_blocking=False):
    for observer in observers:
        observer(aten._copy_from.default, (source, target), {})
    source_alias, target_alias = (on_host(t) if t.is_neuron else t for t in (source, target))
    target_alias.copy_(source_alias)
    return target


def _blocking_to_copy(tensor, non_blocking=False, **kwargs):
    """There is no pinned allocator for a non-blocking copy to use."""
    key = torch._C.DispatchKey.CompositeExplicitAutograd
    return aten._to_copy.default._op_dk(key, tensor, **kwargs)


_fallback = torch.library.Library("_", "IMPL")
_fallback.fallback(run, "PrivateUse1")
_aten = torch.library.Library("aten", "IMPL")
_aten.impl("_copy_from", _copy, "PrivateUse1")
_aten.impl("_to_copy", _blocking_to_copy, "PrivateUse1")
_aten.impl("record_stream", lambda tensor, stream: None, "PrivateUse1")
for _view in _VIEWS:
    _aten.impl(_view, partial(_view.redispatch, CPU_KEYS), "PrivateUse1")
