"""Builds the parts of a run, in the order that the devices need."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import torch

from ..data.samples import Data
from ..parallel.mesh import Mesh
from . import console
from .backends.base import Backend
from .checkpoint.store import Checkpoints
from .config import Config
from .inputs import open_data, open_tokenizer, with_epochs_as_steps
from .loader import Loader
from .report import Report
from .run_folder import Outcome, open_run_folder
from .setup import decide
from .starting_weights import set_starting_weights
from .step import TrainStep
from .world import World


@dataclass(frozen=True)
class Job:
    config: Config
    world: World
    backend: Backend
    data: Data
    loader: Loader
    step: TrainStep
    checkpoints: Checkpoints
    report: Report
    outcome: Outcome  # its `step` is the last one done


@contextmanager
def open_job(config: Config, backend: Backend, world: World) -> Iterator[Job]:
    console.open_console(world.is_main)
    # Whatever can refuse the run comes before the ranks meet and the device starts.
    backend.check_world(world)
    tokenizer = open_tokenizer(config.data)
    setup = decide(config, backend, world, tokenizer)
    data = open_data(config, setup.model, tokenizer)
    config = with_epochs_as_steps(config, data)
    report = Report(config, setup, backend, world)

    device = backend.start(world)
    torch.manual_seed(config.seed)
    with open_run_folder(config, world) as outcome, closing(report):
        if world.is_main:
            console.copy_console_to(config.run_dir / "logs/train.log")
        mesh = Mesh(setup.layout, device)
        step = TrainStep(setup, config.optimizer, backend, mesh)
        checkpoints = Checkpoints(config.run_dir, config.checkpoint, world)
        outcome.step = checkpoints.restore(step.state())
        set_starting_weights(config.model, config.seed, step.model, resumed=outcome.step > 0)
        loader = Loader(mesh, setup.micro_batch, setup.accumulation, backend.pins_memory)
        report.begin(data, outcome.step)
        yield Job(config, world, backend, data, loader, step, checkpoints, report, outcome)
    world.gather(None)  # no rank leaves while another still needs its connections
