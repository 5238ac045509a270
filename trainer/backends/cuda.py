"""NVIDIA GPUs."""

from collections.abc import Callable
from functools import cached_property
from importlib import metadata
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...common.errors import UserError
from ...models.kernels.attention import cudnn_attention
from ...models.kernels.choice import Kernels
from ...models.layers import Attend
from ..world import World
from .base import Backend

if TYPE_CHECKING:
    from ..setup import Setup

# Dense bf16, from NVIDIA's data sheets. The first match counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
}


class Cuda(Backend):
    name = "cuda"
    process_group = "cuda:nccl,cpu:gloo"
    kernels = Kernels(attention=cudnn_attention, logits_per_chunk=2**29, has_grouped_matmul=True)
    pins_memory = keeps_weights_resident = has_triton = True

    def __init__(self) -> None:
        if not torch.cuda.device_count():
            raise UserError(
                f"device=cuda, but torch {torch.__version__} sees no GPU. Install a CUDA build "
                "of torch and check nvidia-smi, or use device=cpu."
            )

    def memory_bytes(self, world: World) -> int:
        return torch.cuda.get_device_properties(world.local_rank).total_memory

    def supports(self, option: str) -> bool:
        return option != "precision=fp8" or torch.cuda.get_device_capability() >= (8, 9)

    def prepare(
        self, setup: "Setup", isolates_documents: bool, world: World, device: torch.device
    ) -> None:
        if setup.precision != "fp32" and torch.cuda.get_device_capability() < (8, 0):
            raise UserError(f"The {self.describe()} has no bf16. Use precision=fp32.")
        if not setup.model.vocab_size:  # and spare the imports
            return
        from ...models.kernels import cast_check, triton_casts  # which registers the kernels

        kernel = triton_casts.triton_make_in_fp8
        if setup.execution.fp8 and (wrong := cast_check.wrongly_made(kernel, device)):
            raise UserError(
                f"precision=fp8: Triton {metadata.version('triton')} gives wrong values on this "
                f"GPU (for {', '.join(sorted(wrong))}). Use precision=bf16, and please report it."
            )
        if setup.execution.compiles_to_triton:
            from ...models.kernels.flex import document_attention

            for module in setup.model.modules():
                if isinstance(module, Attend):
                    module.kernel = document_attention

    def rehearse(self, step: Callable[[], Tensor]) -> Tensor:
        self._recording_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._recording_stream):
            result = step()
        torch.cuda.current_stream().wait_stream(self._recording_stream)
        return result

    def record(self, step: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        graph = torch.cuda.CUDAGraph()
        # Thread-local, because a checkpoint may be on its way to disk.
        with torch.cuda.graph(
            graph, stream=self._recording_stream, capture_error_mode="thread_local"
        ):
            result = step()
        return graph.replay, result

    @cached_property
    def _recording_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def describe(self) -> str:
        return torch.cuda.get_device_name()

    def peak_flops(self) -> float | None:
        known = (peak for name, peak in _PEAK_TFLOPS.items() if name in self.describe())
        return next((peak * 1e12 for peak in known), None)
