"""Builds the parts of a run, in the order that the devices need."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import torch

from ..data.samples import Data
from .backends.base import Backend
from .checkpoint.mirror import mirroring
from .checkpoint.resume import resume
from .checkpoint.store import Checkpoints
from .config import Config
from .control.run_folder import check_run_folder, open_run_folder
from .control.status import Status
from .control.stop import Stop, stop_signals
from .control.watchdog import Watchdog
from .inputs import open_data, open_tokenizer, with_epochs_as_steps
from .loader import Loader
from .reporting import console
from .reporting.device_counters import device_counters
from .reporting.report import Report
from .saved.weights import record_model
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
    status: Status
    stop: Stop
    watchdog: Watchdog

    @contextmanager
    def aside(self, purpose: str) -> Iterator[None]:
        """For long work between steps: not timed as training, and not soon taken for a hang."""
        with self.report.meter.paused(purpose), self.watchdog.patient():
            yield


@contextmanager
def open_job(config: Config, backend: Backend, world: World) -> Iterator[Job]:
    console.open_console(world.is_main)
    # Whatever can refuse the run comes before the ranks meet and the device starts.
    backend.check_world(world)
    check_run_folder(config, length_is_known=not config.train.epochs)
    tokenizer = open_tokenizer(config.data)
    setup = decide(config, backend, world, tokenizer)
    data = open_data(config, setup.model, tokenizer)
    config = with_epochs_as_steps(config, data)
    config.train.check_skip()
    report = Report(config, setup, backend, world)

    device = backend.start(world)
    # Signals are noted until the folder has recorded how the run ended.
    with ExitStack() as signals, open_run_folder(config, world) as folder, ExitStack() as parts:
        status = folder.status
        parts.enter_context(closing(report))
        if world.is_main:
            console.copy_console_to(config.run_dir / "logs/train.log")
        backend.prepare(setup, config.data.isolate_documents, world, device)
        mesh = setup.mesh(device)
        # For dropout: ranks with other samples draw other masks, and TP ranks the same ones.
        torch.manual_seed(hash((config.seed, mesh.data_rank)) % 2**63)
        step = TrainStep(setup, config.optimizer, backend, mesh)
        update_mirror = parts.enter_context(mirroring(config, data.fingerprint, status, world))
        done = resume(config, data.fingerprint, step.state(), backend, world)
        world.on_main(lambda: record_model(config, setup))
        folder.begin(done, tokenizer, data.chat_template)
        set_starting_weights(config.model, config.seed, step.model, resumed=done > 0)
        loader = Loader(mesh, setup.micro_batch, setup.accumulation, backend.pins_memory)

        checkpoints = Checkpoints(config, data.fingerprint, step.state, backend, world)
        checkpoints.on_publish += [folder.record, update_mirror]
        update_mirror()  # an earlier job may have ended in mid-upload
        parts.enter_context(checkpoints.finishing())
        if config.checkpoint.every and done < config.train.steps:
            checkpoints.prepare()
        stop = Stop(config.run_dir, config.train.max_minutes, world)
        signals.enter_context(stop_signals(stop.on_signal))
        watchdog = Watchdog(config.run_dir, config.run.hang_seconds, world, folder.record_failure)
        parts.enter_context(watchdog.watching())
        report.probes.append(step.metrics)
        parts.enter_context(device_counters(report))
        report.begin(data, done)
        yield Job(
            config,
            world,
            backend,
            data,
            loader,
            step,
            checkpoints,
            report,
            status,
            stop,
            watchdog,
        )
    world.gather(None)  # no rank leaves while another still needs its connections
