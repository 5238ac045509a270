"""One rank's matmul and all-reduces, in a process of its own so that a crash can be reported.

python -m myelin.trainer.health.exercise DEVICE SIZE PROGRESS_FILE
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...common.files import write_atomically
from ..backends.choice import choose_backend
from ..control.exits import exit_now
from ..world import World

_WINDOWS, _CALLS = 5, 4


@dataclass
class Progress:
    stage: str = "start"  # then matmul, all-reduce and done
    tflops: float = 0.0
    node_gb_per_s: float = 0.0  # bus bandwidth among this node's ranks, if there are other nodes
    gb_per_s: float = 0.0
    error: str = ""
    failed_at: float = 0.0


def exercise(device_name: str, size: int, progress: Progress, save: Callable[[], None]) -> None:
    backend, world = choose_backend(device_name), World.from_environment()
    import torch
    import torch.distributed as dist

    def seconds(action: Callable[[], Any]) -> float:
        """Of the best window: the first compiles."""
        windows = []
        for _ in range(_WINDOWS):
            backend.synchronize()
            started = time.perf_counter()
            for _ in range(_CALLS):
                action()
            backend.synchronize()
            windows.append((time.perf_counter() - started) / _CALLS)
        return min(windows)

    def all_reduce(group: Any) -> float:
        ranks = dist.get_world_size(group)
        values = torch.full((size * size,), dist.get_rank(group) + 1.0, device=device)
        dist.all_reduce(values, group=group)
        if not (values.cpu() == ranks * (ranks + 1) / 2).all():
            raise ArithmeticError("the sum is wrong")
        taken = seconds(lambda: dist.all_reduce(values.zero_(), group=group))
        return values.nbytes * 2 * (ranks - 1) / ranks / taken / 1e9

    device = backend.start(world)
    progress.stage = "matmul"
    save()
    # Mostly zeros, so that every entry of the product is a small integer, exact even in bf16.
    torch.manual_seed(0)
    left, right = torch.empty(2, size, size).uniform_(-1.2, 1.2).trunc()
    dtype = torch.bfloat16 if backend.default_precision == "bf16" else torch.float32
    a, b = left.to(dtype).to(device), right.to(dtype).to(device)
    probe = torch.randint(1, 1000, (size,)).double()  # Freivalds' check, which covers every entry
    if not torch.equal((a @ b).cpu().double() @ probe, left.double() @ (right.double() @ probe)):
        raise ArithmeticError("the product is wrong")
    progress.tflops = 2 * size**3 / seconds(lambda: a @ b) / 1e12

    progress.stage = "all-reduce"
    save()
    if world.size > world.local_size > 1:
        progress.node_gb_per_s = all_reduce(dist.new_subgroups(world.local_size)[0])
    if world.size > 1:
        progress.gb_per_s = all_reduce(None)
    world.gather(None)
    progress.stage = "done"


def main(device_name: str, size: str, file: str) -> None:
    progress = Progress()

    def save() -> None:
        write_atomically(Path(file), json.dumps(asdict(progress)))

    try:
        exercise(device_name, int(size), progress, save)
    except Exception as error:
        progress.error, progress.failed_at = (
            str(error).partition("\n")[0] or repr(error),
            time.time(),
        )
    save()
    exit_now(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
