"""DDP, FSDP and HSDP, all as FSDP2 over the `replicate` and `fsdp` axes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from ..models.base import Model
from ..models.moe import Experts
from .mesh import Mesh
from .working import own_parameters


def fsdp_axis(module: nn.Module, mesh: Mesh) -> str:
    """Experts are sharded only among the ranks that hold the same ones."""
    return "expert_fsdp" if isinstance(module, Experts) and mesh.layout.ep > 1 else "fsdp"


def apply_fsdp(model: Model, mesh: Mesh, dtype: torch.dtype, reshard: bool) -> None:
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in model.modules():
        module.__dict__["_held_by_fsdp"] = True
    placement = _expert_placement(model, mesh) if mesh.layout.ep > 1 else None
    for part in [*model.blocks(), *model.ends(), model]:
        unit: Any = fully_shard(
            part,
            mesh=_data_mesh(mesh, "fsdp"),
            mp_policy=policy,
            reshard_after_forward=reshard and part is not model,
            shard_placement_fn=placement,
        )
        # Gradients are summed: the step divides once, by its global count of targets.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    if any(not weight.requires_grad for end in model.ends() for weight in end.parameters()):
        # Or the first block would gather, for nothing, the frozen embedding that ran before it.
        first: Any = model.blocks()[0]
        first.set_modules_to_backward_prefetch([first])


def _data_mesh(mesh: Mesh, axis: str) -> DeviceMesh:
    return mesh[("replicate", axis) if mesh.layout.replicate > 1 else axis]


def _expert_placement(model: Model, mesh: Mesh) -> Callable[[nn.Parameter], Any]:
    """A mesh per parameter. Experts as a unit of their own would put hooks in a compiled block."""
    # New in torch 2.13.
    from torch.distributed.fsdp._fully_shard._fsdp_common import ShardPlacementResult
    from torch.distributed.fsdp._fully_shard._fsdp_init import _get_mesh_info

    among_holders: Any = _get_mesh_info(_data_mesh(mesh, "expert_fsdp"))
    placements = {
        weight: ShardPlacementResult(Shard(0), among_holders)
        for module, _, weight in own_parameters(model)
        if fsdp_axis(module, mesh) == "expert_fsdp"
    }
    return placements.get


def prepare_micro_batch(model: Any, is_last: bool, reshard: bool) -> None:
    """Puts off to the step's last micro-batch all the communication that memory allows."""
    model.set_is_last_backward(is_last)
    if reshard:
        model.set_requires_all_reduce(is_last)
    else:
        model.set_requires_gradient_sync(is_last)
        model.set_reshard_after_backward(is_last)
