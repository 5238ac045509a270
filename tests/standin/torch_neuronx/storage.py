"""A device tensor is host memory under another label. `_host` keeps that memory alive."""

import torch

from . import runtime

DEVICE = torch.device("neuron", 0)
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def on_host(tensor):
    """A CPU tensor over the same memory."""
    memory = getattr(tensor.untyped_storage(), "_host", None)
    memory = torch.UntypedStorage(0) if memory is None else memory
    alias = torch.empty(0, dtype=tensor.dtype)
    return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def on_device(host):
    runtime.started = True
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _point(tensor, _relabel(host.untyped_storage()), host)


def follow(tensor, host):
    """Catches up with an operator that resized or replaced the memory of `host`."""
    storage, memory = tensor.untyped_storage(), host.untyped_storage()
    if (storage.data_ptr(), storage.nbytes()) != (memory.data_ptr(), memory.nbytes()):
        storage._swap_data_ptr_(_relabel(memory))
    storage._host = memory
    _point(tensor, storage, host)


def _relabel(memory):
    build = torch._C._construct_storage_from_data_pointer
    storage = build(memory.data_ptr(), DEVICE, memory.nbytes())
    storage._host = memory
    return storage


def _point(tensor, storage, like):
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        CPU_KEYS, tensor, storage, like.storage_offset(), like.shape, like.stride()
    )
    return tensor


# The device has no allocator, so these two would crash. FSDP resizes; deepcopy clones.
_host_resize, _host_clone = torch.UntypedStorage.resize_, torch.UntypedStorage.clone


def _resize(storage, size):
    if storage.device.type != "neuron":
        return _host_resize(storage, size)
    _host_resize(storage._host, size)
    storage._swap_data_ptr_(_relabel(storage._host))
    return storage


def _clone(storage):
    if storage.device.type != "neuron":
        return _host_clone(storage)
    return _relabel(_host_clone(storage._host))


torch.UntypedStorage.resize_, torch.UntypedStorage.clone = _resize, _clone
