"""Lets a layer read `self.weight` and get the plain tensor that it should compute with.

Parameters stay what optimizers and checkpoints need: fp32 DTensors under their own names.
(`torch.nn.utils.parametrize` would rename them.)
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn


def derive_working_weight(module: nn.Module, name: str, step: Callable[[Tensor], Tensor]) -> None:
    """Reading the parameter now applies `step`, before the steps that were added earlier."""
    steps = module.__dict__.setdefault("_working_steps", {})
    if name not in steps:
        module.__class__ = _with_property(type(module), name)
    steps[name] = (step, *steps.get(name, ()))


@cache  # one class for all like modules, or each block would compile anew
def _with_property(base: type, name: str) -> type:
    def read(module: Any) -> Tensor:
        weight = module._parameters[name]
        if module.__dict__.get("_held_by_fsdp") and _is_at_rest(weight):
            return weight  # FSDP2 itself is asking
        for step in module._working_steps[name]:
            weight = step(weight)
        return weight

    return type(base.__name__, (base,), {name: property(read)})


def _is_at_rest(weight: Any) -> bool:
    axes = weight.device_mesh.mesh_dim_names if hasattr(weight, "device_mesh") else ()
    return "fsdp" in axes or "expert_fsdp" in axes


def on_local_weights(part: nn.Module, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps DTensors out of a compiled graph.

    They slow compilation, and torch 2.13 fails on one beside attention that is recomputed.
    """
    places = [(module._parameters, name) for module, name, _ in own_parameters(part)]
    is_old = torch.__version__ < "2.13"

    def call(*arguments: Any, **named: Any) -> Any:
        split: Any = [(at, key, at[key]) for at, key in places if hasattr(at[key], "to_local")]
        for at, key, weight in split:
            at[key] = weight.to_local()
            if is_old:  # or it would save the FP8 copy, undoing resharding
                torch._dynamo.mark_static_address(at[key], guard=False)
        try:
            return compiled(*arguments, **named)
        finally:
            for at, key, weight in split:
                at[key] = weight

    return call


def own_parameters(model: nn.Module) -> list[tuple[nn.Module, str, nn.Parameter]]:
    """Every parameter, with the module that holds it and its name there."""
    return [
        (module, name, parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
    ]
