"""Times workloads as one rank of a job."""

import logging
import platform
import shutil
import sys
from contextlib import redirect_stdout
from typing import Any

import torch

from ...common.units import GIB
from ..backends.base import Backend
from ..backends.node import versions
from ..job import Job, open_job
from ..loop import train
from ..world import World
from .hardware import Hardware
from .request import HARDWARE, Request
from .timing import Result, Timer


def measure(request: Request, backend: Backend, world: World) -> dict[str, Any]:
    """A process starts its device once, so a request holds at most one recipe."""
    config, results = request.config(), []
    timer = Timer(request.windows, request.seconds, backend.synchronize, world)
    if request.recipe:
        logging.disable(logging.INFO)  # each window would print its own closing table
        with redirect_stdout(sys.stderr), open_job(config, backend, world) as job:
            results.append(_time_recipe(job, timer))
        if world.is_main:
            shutil.rmtree(config.run_dir)
        device = job.loader.mesh.device
    else:
        backend.check_world(world)
        device = backend.start(world)
    hardware = Hardware(backend, device, timer, config.precision)
    for name in request.workloads:
        results += getattr(hardware, name)() if name in HARDWARE else []
    return {
        "hardware": {"device": backend.describe(), "host": describe_host()},
        "versions": versions(),
        "results": [result | {"ranks": world.size} for result in results],
    }


def _time_recipe(job: Job, timer: Timer) -> Result:
    """A window is the training loop itself, with its loading and logging."""
    config, report, setup = job.config, job.report, job.report.setup

    def run(steps: int) -> None:
        config.train.steps = job.status.step + steps
        train(job)
        if job.stop.agree(save_failed=False):
            raise KeyboardInterrupt

    per_step: dict[str, float] = {"steps_per_s": 1}
    if setup.model.vocab_size:
        per_step["tokens_per_s"] = report.tokens_per_step
    if peak := job.backend.peak_flops():
        per_step["mfu"] = report.tokens_per_step * report.flops_per_token / peak / job.world.size
    description = (
        f"{setup.model.description}; {config.train.global_batch} x {setup.tokens_per_sample} a "
        f"step, in micro-batches of {setup.micro_batch}; {config.optimizer.name}; "
        f"{setup.precision}, {'compiled' if setup.execution.compile else 'eager'}; "
        f"{setup.layout}; recompute {setup.execution.recompute}"
    )
    result = timer.measure(run).result(config.recipe, description, **per_step)
    return result | {"memory_gib": max(job.world.gather(job.backend.peak_memory_bytes())) / GIB}


def describe_host() -> str:
    return f"{platform.platform()}, {torch.backends.cpu.get_cpu_capability()}"
