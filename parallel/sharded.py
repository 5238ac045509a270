"""The one order in which parallelism is applied, and the model that results.

Each kind is imported only if used: DTensor takes a second to load, and one process never needs it.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..models.base import Model
from ..models.decoder import Decoder
from ..models.fp8 import convert_to_fp8
from ..models.layers import SwiGLU
from ..models.loss import ChunkLoss
from ..models.wrapped import Wrapped
from .layout import Layout
from .mesh import Mesh
from .recompute import apply_recompute
from .shards import Shard, local_part, locate
from .single import ResidentWeights
from .working import derive_working_weight, on_local_weights, own_parameters

MicroBatch = Mapping[str, Tensor]


@dataclass(frozen=True)
class Execution:
    """How a model runs. Only the three kinds of precision change what it learns."""

    dtype: torch.dtype = torch.float32
    recompute: str = "none"
    reshard: bool = True
    traced: bool = False
    compile: Callable[[Any], Any] | None = None
    recompute_share: float = 1.0  # of the blocks; the others take the next lighter mode
    weight_dtype: torch.dtype = torch.float32
    fp8: bool = False
    resident: bool = False  # on a lone rank; see single.py
    replay: bool = False
    triton: bool = False

    @property
    def fuses_operands(self) -> bool:
        """SwiGLU and the loss go through `kernels/casts.py`."""
        return self.triton or self.fp8

    @property
    def compiles_to_triton(self) -> bool:
        """Which brings FlexAttention, and a compiled update."""
        return self.triton and self.compile is not None


class ShardedModel:
    """Takes a model on the meta device. Its weights come out allocated, but not initialised."""

    def __init__(self, model: Model, mesh: Mesh, execution: Execution) -> None:
        self.module, self.mesh, self.execution = model, mesh, execution
        layout = mesh.layout
        self._uses_fsdp2 = layout.replicate * layout.fsdp_ranks > 1 and not execution.traced
        self.fp8_matmuls = convert_to_fp8(model, mesh.device) if execution.fp8 else []
        for module in model.modules():
            if isinstance(module, SwiGLU | ChunkLoss):
                module.is_fused = execution.fuses_operands
        for weight in model.parameters():  # a frozen one needs no master copy
            kept_as = execution.weight_dtype if weight.requires_grad else execution.dtype
            weight.data = weight.data.to(kept_as)
        _move_buffers(model, mesh.device)
        _split_layers(model, mesh)
        self.resident = None
        if isinstance(model, Decoder) and keeps_weights_resident(model, layout, execution):
            self.resident = ResidentWeights(model, mesh.device, execution.dtype)
        apply_recompute(
            model, execution.recompute, execution.recompute_share, bool(execution.compile)
        )
        if execution.compile:
            for part in model.compiled_parts():
                part.forward = on_local_weights(part, execution.compile(part.forward))
        self.pipeline = None
        if layout.pp > 1:
            from .pipeline import Pipeline

            keeps_gradients = self._uses_fsdp2 and not execution.reshard
            self.pipeline = Pipeline(model, mesh, execution.dtype, not keeps_gradients)
        self._parts = self.pipeline.stages if self.pipeline else [model]

        self.weights: dict[str, Shard] = {}
        for part in self._parts:
            self.weights |= self._shard_weights(part)
        for name in model.shared_by_end_stages() if self.pipeline else []:
            if shard := self.weights.get(name):
                self.weights[name] = replace(shard, copies=2 * shard.copies)
        self.trainable = {
            name: shard for name, shard in self.weights.items() if shard.tensor.requires_grad
        }

    def _shard_weights(self, part: Model) -> dict[str, Shard]:
        mesh, execution, located = self.mesh, self.execution, {}
        if execution.traced:
            from .traced import apply_traced_fsdp

            located = apply_traced_fsdp(part, mesh, execution.dtype, execution.reshard)
        elif self._uses_fsdp2:
            from .fsdp import apply_fsdp

            apply_fsdp(part, mesh, execution.dtype, execution.reshard)
        elif execution.dtype != execution.weight_dtype:
            for module, name, _ in own_parameters(part):
                derive_working_weight(module, name, partial(_cast, execution.dtype))
        _allocate(part, mesh.device)
        return {
            name: located.get(id(weight)) or locate(weight, mesh.layout.ranks // mesh.layout.pp)
            for name, weight in part.named_parameters()
        }

    def forward_backward(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """This rank's part of the summed loss. The parts of all ranks add up to the whole."""
        if self.pipeline:
            return self.pipeline.run(micro_batches)
        losses = []
        with self.resident.step() if self.resident else nullcontext():
            for number, batch in enumerate(micro_batches, 1):
                if self._uses_fsdp2:
                    from .fsdp import prepare_micro_batch

                    is_last = number == len(micro_batches)
                    prepare_micro_batch(self.module, is_last, self.execution.reshard)
                loss = self.module(**batch)
                loss.backward()
                losses.append(loss.detach())
        return sum(losses[1:], losses[0])

    @torch.no_grad()
    def evaluate(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        self.module.eval()
        if self.pipeline:
            losses = [self.pipeline.run(micro_batches)]
        else:
            losses = [self.module(**batch) for batch in micro_batches]
        self.module.train()
        for module in (module for part in self._parts for module in part.modules()):
            if hasattr(module, "reshard"):  # or the next step would reuse gathered weights
                module.reshard()  # pyright: ignore[reportCallIssue]
        return sum(losses[1:], losses[0])

    def take_gradients(self) -> dict[str, Tensor]:
        """The local gradient of the summed loss for each trainable weight. Clears the model's."""
        gradients, partial_over_tp = {}, []
        for name, shard in self.trainable.items():
            grad, shard.tensor.grad = shard.tensor.grad, None
            gradients[name] = torch.zeros_like(shard.local) if grad is None else local_part(grad)
            if "tp" not in dict(shard.splits):
                partial_over_tp.append(gradients[name])
        self.mesh.group("tp").sum_in_place(partial_over_tp)
        if self.execution.traced:
            self.mesh.group("replicate").sum_in_place(list(gradients.values()))
        if self.pipeline:
            self.pipeline.add_up_shared(gradients)
        return gradients


def keeps_weights_resident(model: Model, layout: Layout, execution: Execution) -> bool:
    is_alone = layout.ranks == 1 and not execution.traced
    is_trained_whole = all(weight.requires_grad for weight in model.parameters())
    # Not a subclass, which could scale the loss after the head has added its gradient.
    return execution.resident and is_alone and is_trained_whole and type(model) is Decoder


def _split_layers(model: Model, mesh: Mesh) -> None:
    layout = mesh.layout
    if layout.tp > 1 and isinstance(model, Wrapped):
        from .transformers_plan import apply_transformers_plan

        apply_transformers_plan(model, mesh["tp"], mesh.group("tp"))
    elif layout.tp > 1:
        from .tensor import apply_tensor_parallel

        apply_tensor_parallel(model, mesh["tp"], mesh.group("tp"))
    if layout.cp > 1:
        from .context import apply_context_parallel

        apply_context_parallel(model, mesh.group("cp"))
    if model.expert_count and layout.ep * layout.tp > 1:
        from .experts import split_experts

        split_experts(model, mesh)


def _cast(dtype: torch.dtype, weight: Tensor) -> Tensor:
    return weight.to(dtype)


def _move_buffers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))


def _allocate(model: nn.Module, device: torch.device) -> None:
    """Gives each parameter memory in place, so that shared ones stay shared."""
    swapping = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model._apply(lambda t: torch.empty_like(t, device=device) if t.is_meta else t)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swapping)
