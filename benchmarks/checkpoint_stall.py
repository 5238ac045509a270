"""How long a save holds training up, beside torch's own saves and a bare copy of the same state.

    python benchmarks/checkpoint_stall.py recipe=smollm135m data=synthetic run.dir=SCRATCH
    torchrun --nproc-per-node 8 benchmarks/checkpoint_stall.py recipe=llama8b data=synthetic ...

`run.dir` picks the file system. The benchmark makes a folder in it, and removes that.
"""

import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from myelin.trainer.backends.choice import choose_backend
from myelin.trainer.control.exits import exit_now, reporting_mistakes
from myelin.trainer.settings.compose import compose
from myelin.trainer.world import World

ROUNDS = 5  # after one that warms up


def main() -> None:
    config, world = compose(sys.argv[1:]), World.from_environment()
    backend = choose_backend(config.device)

    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import DTensor

    from myelin.parallel.mesh import Mesh
    from myelin.trainer.checkpoint.reader import open_checkpoint
    from myelin.trainer.checkpoint.store import Checkpoints
    from myelin.trainer.setup import decide
    from myelin.trainer.step import TrainStep

    setup = decide(config, backend, world, None)
    step = TrainStep(setup, config.optimizer, backend, Mesh(setup.layout, backend.start(world)))
    state = step.state()
    for shard in state.values():
        shard.local.normal_()

    def for_dcp(name: str) -> Any:
        """Moments are plain local tensors here, and DCP needs to know where they lie."""
        shard = state[name]
        weight: Any = state.get(f"model.{name.split('.', 2)[-1]}", shard).tensor
        if not isinstance(weight, DTensor) or weight.shape != shard.shape:
            return shard.tensor.detach()
        place = weight.device_mesh, weight.placements
        return DTensor.from_local(shard.local, *place, shape=weight.shape, stride=weight.stride())

    config.run_dir.mkdir(parents=True, exist_ok=True)
    config.run.dir = world.on_main(lambda: tempfile.mkdtemp(dir=config.run_dir))
    config.checkpoint.keep = 1
    checkpoints = Checkpoints(config, "", step.state, backend, world)
    checkpoints.prepare()
    theirs, peer_folder = {name: for_dcp(name) for name in state}, config.run_dir / "dcp"
    hosts = world.for_another_thread(timedelta(hours=1)).hosts
    group = {"process_group": hosts, "no_dist": world.size == 1}
    pinned, sources = backend.pins_memory, [shard.local for shard in state.values()]
    # DCP at its best: the faster of one and four threads, and buffers reused where it can pin them.
    stager = dcp.FileSystemWriter(peer_folder, cache_staged_state_dict=pinned)
    buffers = [torch.zeros(t.shape, dtype=t.dtype, pin_memory=pinned) for t in sources]
    seconds: dict[str, list[float]] = {}

    def timed(name: str, action: Callable[[], Any]) -> Any:
        backend.synchronize()
        world.gather(None)
        started = time.perf_counter()
        result = action()
        backend.synchronize()
        elapsed = time.perf_counter() - started
        seconds.setdefault(name, []).append(max(world.gather(elapsed)))
        return result

    def bare_copy() -> None:
        for buffer, source in zip(buffers, sources, strict=True):
            buffer.copy_(source, non_blocking=pinned)

    def dcp_save(threads: int) -> None:
        writer = dcp.FileSystemWriter(peer_folder, thread_count=threads)
        dcp.save(theirs, storage_writer=writer, **group)

    def clear(folder: Path) -> None:
        world.on_main(lambda: shutil.rmtree(folder))

    def one_round(number: int) -> None:
        timed("bare copy to host memory", bare_copy)
        timed("Myelin: stall", lambda: checkpoints.save(number))
        timed("Myelin: write, in the background", checkpoints.wait)
        timed("Myelin: load, with checksums", lambda: open_checkpoint(config.run_dir).load(state))
        timed(
            "dcp.async_save: stall", lambda: dcp.async_save(theirs, storage_writer=stager, **group)
        ).result()
        clear(peer_folder)
        timed("dcp.save, 4 threads", lambda: dcp_save(4))
        clear(peer_folder)
        timed("dcp.save", lambda: dcp_save(1))
        timed("dcp.load", lambda: dcp.load(theirs, checkpoint_id=peer_folder, **group))
        clear(peer_folder)

    warnings.simplefilter("ignore")
    for number in range(ROUNDS + 1):
        one_round(number + 1)
    clear(config.run_dir)

    if world.is_main:
        median = {name: statistics.median(values[1:]) for name, values in seconds.items()}
        size = sum(shard.shape.numel() * shard.local.itemsize for shard in state.values())
        print(f"{size / 1e9:.2f} GB on {world.size} x {backend.describe()}; median of {ROUNDS}")
        for name, (_, *values) in seconds.items():
            print(f"  {name:<34}{median[name]:7.3f} s  ({min(values):.3f} to {max(values):.3f})")
        stall, blocking = (
            median["Myelin: stall"],
            min(median["dcp.save"], median["dcp.save, 4 threads"]),
        )
        print(f"The first save stalled for {seconds['Myelin: stall'][0]:.3f} s.")
        print(f"stall / dcp.save   {stall / blocking:.3f}")
        print(f"stall / bare copy  {stall / median['bare copy to host memory']:.3f}")


if __name__ == "__main__":
    with reporting_mistakes():
        main()
    exit_now(0)
