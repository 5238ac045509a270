"""Any machine's CPU: for debugging a recipe and for tests."""

import ctypes
import platform
import resource
import sys
from functools import partial
from pathlib import Path

import psutil
import torch
from torch import Tensor

from ...common.units import GIB
from ...models.kernels.banded import banded_attention
from ...models.kernels.choice import Kernels
from ..world import World
from .base import Backend

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4  # from glibc's malloc.h


class Cpu(Backend):
    name = "cpu"
    process_group = "gloo"
    compiles_by_default = False
    default_precision = "fp32"
    kernels = Kernels(
        attention=banded_attention,
        logits_per_chunk=2**26,
        chunk_follows_head=True,
        has_grouped_matmul=True,
        has_in_place=True,
    )
    micro_batch_tokens = 2048
    comfortable_share = 0.45  # a heap that keeps freed memory grows to twice what is in use
    keeps_weights_resident = True
    options = ("precision=fp8", "optimizer.compact=true")  # for checking them, not for speed

    def device_count(self) -> int:
        return 1

    def memory_bytes(self, world: World) -> int:
        # Whole GiB, so that like nodes choose alike.
        return psutil.virtual_memory().total // GIB * GIB // world.local_size

    def check_world(self, world: World) -> None:
        pass

    def start(self, world: World) -> torch.device:
        tune_process()
        self.join(world)
        return torch.device("cpu")

    def describe(self) -> str:
        threads = torch.get_num_threads()
        return f"CPU, {threads} thread{'s' * (threads > 1)}"

    @staticmethod
    def norms(tensors: list[Tensor]) -> list[Tensor]:
        """Row by row: torch adds squares one after another, and is 0.5% off by 60 million."""
        norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
        return [norm(norm(tensor, dim=-1)) for tensor in tensors]

    def synchronize(self) -> None:
        pass

    def peak_memory_bytes(self) -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def tune_process() -> None:
    if platform.libc_ver()[0] != "glibc":
        return
    # Keep freed memory: faulting large tensors in again can take a third of a step.
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    mallopt(_M_MXFAST, 0)  # small free chunks would keep the large ones between them apart
    if "AuthenticAMD" in Path("/proc/cpuinfo").read_text():
        _prefer_onednn()


def _prefer_onednn() -> None:
    """MKL leaves AMD's AVX-512 idle, and oneDNN's fp32 matmul is twice as fast there.

    torch hands it fp32 matmuls only along with leave to round them to bf16, which it takes only on
    Intel's matrix units. The leave is withdrawn if a single bit is lost.
    """
    torch.set_float32_matmul_precision("medium")
    every_bit = torch.full((256, 256), 1 + 2**-23)
    if not torch.equal(every_bit @ torch.eye(256), every_bit):
        torch.set_float32_matmul_precision("highest")
