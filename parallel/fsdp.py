"""DDP, FSDP and HSDP, all as FSDP2 over the `replicate` and `fsdp` axes."""

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from ..models.base import Model
from ..models.moe import Experts
from .mesh import Mesh


def fsdp_axis(module: nn.Module, mesh: Mesh) -> str:
    """Experts are sharded only among the ranks that hold the same ones."""
    return "expert_fsdp" if isinstance(module, Experts) and mesh.layout.ep > 1 else "fsdp"


def apply_fsdp(model: Model, mesh: Mesh, dtype: torch.dtype, reshard: bool) -> None:
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in model.modules():
        module.__dict__["_held_by_fsdp"] = True
    experts = [module for module in model.modules() if fsdp_axis(module, mesh) != "fsdp"]
    for part in [*experts, *model.blocks(), *model.ends(), model]:
        axis = fsdp_axis(part, mesh)
        unit: Any = fully_shard(
            part,
            mesh=mesh[("replicate", axis) if mesh.layout.replicate > 1 else axis],
            mp_policy=policy,
            reshard_after_forward=reshard and part is not model,
        )
        # Gradients are summed: the step divides once, by its global count of targets.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)


def prepare_micro_batch(model: Any, is_last: bool, reshard: bool) -> None:
    """Puts off to the step's last micro-batch all the communication that memory allows."""
    model.set_is_last_backward(is_last)
    if reshard:
        model.set_requires_all_reduce(is_last)
    else:
        model.set_requires_gradient_sync(is_last)
        model.set_reshard_after_backward(is_last)
