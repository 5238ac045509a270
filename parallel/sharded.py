"""The one order in which parallelism is applied, and the model that results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..models.base import Model
from .mesh import Mesh
from .recompute import apply_recompute
from .shards import Shard, local_part, locate
from .working import derive_working_weight, own_parameters

MicroBatch = Mapping[str, Tensor]


@dataclass(frozen=True)
class Execution:
    """How a model runs. None of it changes what the model learns, beyond rounding."""

    dtype: torch.dtype = torch.float32
    recompute: str = "none"
    reshard: bool = True
    traced: bool = False
    compile: Callable[[Any], Any] | None = None


class ShardedModel:
    """Takes a model on the meta device. Its weights come out allocated, but not initialised."""

    def __init__(self, model: Model, mesh: Mesh, execution: Execution) -> None:
        self.module, self.mesh, self.execution = model, mesh, execution
        layout = mesh.layout
        self._uses_fsdp = layout.replicate * layout.fsdp_ranks > 1

        # Imports are local because DTensor's take a second, which a single process never needs.
        if layout.tp > 1:
            from .tensor import apply_tensor_parallel

            apply_tensor_parallel(model, mesh["tp"], mesh.group("tp"))
        self._partial_over_tp = [
            name
            for name, parameter in model.named_parameters()
            if layout.tp > 1 and parameter.requires_grad and local_part(parameter) is parameter
        ]
        # Buffers keep their values, so they move; `to_empty` would wipe the RoPE tables.
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(mesh.device))
        apply_recompute(model, execution.recompute)
        if execution.compile:
            for part in model.compiled_parts():
                part.forward = execution.compile(part.forward)
        if self._uses_fsdp:
            from .fsdp import apply_fsdp

            apply_fsdp(model, mesh, execution.dtype, execution.reshard)
        elif execution.dtype != torch.float32:
            for module, name, _ in own_parameters(model):
                derive_working_weight(module, name, partial(_cast, execution.dtype))
        _allocate(model, mesh.device)

        self.weights: dict[str, Shard] = {
            name: locate(parameter, layout.ranks) for name, parameter in model.named_parameters()
        }
        self.trainable = {
            name: shard for name, shard in self.weights.items() if shard.tensor.requires_grad
        }

    def forward_backward(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """This rank's part of the summed loss. The parts of all ranks add up to the whole."""
        losses = []
        for batch in micro_batches:
            if self._uses_fsdp:
                from .fsdp import prepare_micro_batch

                prepare_micro_batch(self.module, batch is micro_batches[-1], self.execution.reshard)
            loss = self.module(**batch)
            loss.backward()
            losses.append(loss.detach())
        return sum(losses[1:], losses[0])

    @torch.no_grad()
    def evaluate(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        losses = [self.module(**batch) for batch in micro_batches]
        for module in self.module.modules():
            if hasattr(module, "reshard"):  # or the next step would reuse gathered weights
                module.reshard()  # pyright: ignore[reportCallIssue]
        return sum(losses[1:], losses[0])

    def take_gradients(self) -> dict[str, Tensor]:
        """The local gradient of the summed loss for each trainable weight. Clears the model's."""
        gradients = {}
        for name, shard in self.trainable.items():
            grad, shard.tensor.grad = shard.tensor.grad, None
            gradients[name] = torch.zeros_like(shard.local) if grad is None else local_part(grad)
        partials = [gradients[name] for name in self._partial_over_tp if gradients[name].numel()]
        if partials:
            total = self.mesh.group("tp").sum(torch.cat([grad.flatten() for grad in partials]))
            for grad, part in zip(
                partials, total.split([g.numel() for g in partials]), strict=True
            ):
                grad.copy_(part.view_as(grad))
        return gradients


def _cast(dtype: torch.dtype, weight: Tensor) -> Tensor:
    return weight.to(dtype)


def _allocate(model: Model, device: torch.device) -> None:
    """Gives each parameter memory in place, so that shared ones stay shared."""
    swapping = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model._apply(lambda t: torch.empty_like(t, device=device) if t.is_meta else t)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swapping)
