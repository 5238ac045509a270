"""The `neuron` process group: gloo, pointed at the tensors' host memory."""

import warnings
from functools import partial

import torch
import torch.distributed as dist

from . import runtime
from .operators import run

_COLLECTIVES = (
    "allreduce_",
    "allreduce_coalesced_",
    "broadcast_",
    "allgather_",
    "_allgather_base_",
    "allgather_into_tensor_coalesced_",
    "_reduce_scatter_base_",
    "reduce_scatter_tensor_coalesced_",
    "alltoall_base_",
    "scatter_",
    "gather_",
    "send",
    "recv_",
    "barrier",
)


def _create(store, rank, size, timeout):
    assert dist.is_initialized() or not runtime.started, "the runtime started before the group"
    return dist.ProcessGroupGloo(store, rank, size, timeout)


dist.Backend.register_backend("neuron", _create, devices=["neuron"])
warnings.filterwarnings("ignore", "Warning only once for all operators")
_c10d = torch.library.Library("c10d", "IMPL")
for _name in _COLLECTIVES:
    _operator = getattr(torch.ops.c10d, _name).default
    _c10d.impl(_operator, partial(run, _operator), "PrivateUse1", allow_override=True)
