"""NVIDIA GPUs."""

import torch

from ...common.errors import UserError
from ...models.kernels.attention import cudnn_attention
from ...models.kernels.choice import Kernels
from ..world import World
from .base import Backend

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
    pins_memory = True

    def __init__(self) -> None:
        if not torch.cuda.device_count():
            raise UserError(
                f"device=cuda, but torch {torch.__version__} sees no GPU. Install a CUDA build "
                "of torch and check nvidia-smi, or use device=cpu."
            )

    def memory_bytes(self, world: World) -> int:
        return torch.cuda.get_device_properties(world.local_rank).total_memory

    def describe(self) -> str:
        return torch.cuda.get_device_name()

    def peak_flops(self) -> float | None:
        known = (peak for name, peak in _PEAK_TFLOPS.items() if name in self.describe())
        return next((peak * 1e12 for peak in known), None)
