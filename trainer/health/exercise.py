"""One rank's matmul and all-reduces, in a process of its own so that a crash can be reported."""

import os
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from ..backends.choice import choose_backend
from ..bench.timing import Timer, repeated
from ..control.exits import exit_now
from ..world import World
from .findings import Progress

_WINDOWS, _CALLS = 5, 4


def exercise(
    environment: dict[str, str], size: int, progress: Progress, reports: Connection
) -> None:
    """Sends its progress as each stage begins."""
    os.environ.update(environment)
    os.dup2(2, 1)  # standard output is for the doctor's report
    try:
        for stage in _stages(size, progress):
            progress.stage = stage
            reports.send(progress)
    except Exception as error:
        progress.error = str(error).partition("\n")[0] or repr(error)
        progress.failed_at = time.time()
        reports.send(progress)
    exit_now(0)


def _stages(size: int, progress: Progress) -> Iterator[str]:
    backend, world = choose_backend(progress.device.partition(":")[0]), World.from_environment()
    import torch
    import torch.distributed as dist

    def seconds(action: Callable[[], Any]) -> float:
        """On this rank alone, in the best window: the first compiles."""
        timer = Timer(_WINDOWS, 0, backend.synchronize, World())
        return min(timer.elapsed(repeated(action), _CALLS) for _ in range(_WINDOWS)) / _CALLS

    def all_reduce(group: Any) -> float:
        ranks = dist.get_world_size(group)
        values = torch.full((size * size,), dist.get_rank(group) + 1.0, device=device)
        dist.all_reduce(values, group=group)
        if not (values.cpu() == ranks * (ranks + 1) / 2).all():
            raise ArithmeticError("the sum is wrong")
        taken = seconds(lambda: dist.all_reduce(values.zero_(), group=group))
        return values.nbytes * 2 * (ranks - 1) / ranks / taken / 1e9

    device = backend.start(world)
    yield "matmul"
    # Mostly zeros, so that every entry of the product is a small integer, exact even in bf16.
    torch.manual_seed(0)
    left, right = torch.empty(2, size, size).uniform_(-1.2, 1.2).trunc()
    dtype = torch.bfloat16 if backend.default_precision == "bf16" else torch.float32
    a, b = left.to(dtype).to(device), right.to(dtype).to(device)
    probe = torch.randint(1, 1000, (size,)).double()  # Freivalds' check, which covers every entry
    if not torch.equal((a @ b).cpu().double() @ probe, left.double() @ (right.double() @ probe)):
        raise ArithmeticError("the product is wrong")
    progress.tflops = 2 * size**3 / seconds(lambda: a @ b) / 1e12

    yield "all-reduce"
    if world.size > world.local_size > 1:
        progress.node_gb_per_s = all_reduce(dist.new_subgroups(world.local_size)[0])
    if world.size > 1:
        progress.gb_per_s = all_reduce(None)
    world.gather(None)
    yield "done"
