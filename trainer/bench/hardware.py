"""The ceilings of a device and its links. All ranks run at once; the slowest one's rate counts."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from ...parallel.layout import Layout
from ...parallel.mesh import Mesh
from ..backends.base import Backend
from .timing import Result, Timer, repeated

_MIB = 2**20


@dataclass(frozen=True)
class Hardware:
    """One method for each workload."""

    backend: Backend
    device: torch.device
    timer: Timer
    precision: str

    def memory(self) -> Iterator[Result]:
        size = 1024 * _MIB  # far more than any cache holds
        values = torch.ones(size // 4, device=self.device)
        for name, step in {"read": values.sum, "write": partial(values.fill_, 1.0)}.items():
            timing = self.timer.measure(repeated(step))
            yield timing.result(f"memory {name}", "1 GiB of fp32", gb_per_s=size / 1e9)

    def matmul(self) -> Iterator[Result]:
        precision = self.backend.default_precision if self.precision == "auto" else self.precision
        size = self.backend.micro_batch_tokens // 2
        # Random values: a chip multiplies zeros on less power, and so at a higher clock.
        left, right = (torch.randn(size, size).to(self.device) for _ in range(2))
        if precision == "fp8":
            left, right = left.to(torch.float8_e4m3fn), right.to(torch.float8_e4m3fn)
            one = torch.ones((), device=self.device)
            step = partial(torch._scaled_mm, left, right.T, one, one, out_dtype=torch.bfloat16)
        else:
            dtype = torch.bfloat16 if precision == "bf16" else torch.float32
            step = partial(torch.mm, left.to(dtype), right.to(dtype).T)
        timing = self.timer.measure(repeated(step))
        description = f"{size} x {size} x {size}, {precision}"
        yield timing.result("matmul", description, tflop_per_s=2 * size**3 / 1e12)

    def collectives(self) -> Iterator[Result]:
        """Bus bandwidth, as nccl-tests defines it: the bytes that leave each rank."""
        ranks = self.timer.world.size
        group = Mesh(Layout(shard=ranks), self.device).world
        for mib in (1, 128):  # bound by latency, and by bandwidth
            whole = torch.ones(mib * _MIB // 4 // ranks * ranks, device=self.device)
            sent = whole.nbytes * (ranks - 1) / ranks / 1e9
            for name, step, passes in [
                ("all-reduce", partial(group.sum, whole), 2),
                ("all-gather", partial(group.gather, group.own_slice(whole)), 1),
                ("reduce-scatter", partial(group.scatter_sum, whole), 1),
                ("all-to-all", partial(group.exchange, whole), 1),
            ]:
                timing = self.timer.measure(repeated(step))
                rates = {"bus_gb_per_s": passes * sent, "calls_per_s": 1}
                yield timing.result(f"{name}, {mib} MiB", "fp32", **rates)
