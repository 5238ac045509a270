"""Compiles a run's graphs on one machine, by playing some of its ranks over a fake group."""

import torch

from ..parallel.layout import Layout
from .backends.choice import choose_backend
from .config import Config
from .control.non_finite import Results
from .fake_group import join_fake_group
from .inputs import open_data, open_tokenizer
from .loader import Loader
from .reporting.compile_watch import Compiled, compiled_so_far
from .reporting.console import open_console
from .setup import decide
from .step import TrainStep
from .world import World


def distinct_ranks(layout: Layout) -> list[int]:
    """The places in the mesh that have graphs of their own.

    Graphs differ by pipeline stage, and by share of the vocabulary and of the experts.
    """
    stages = range(0, layout.ranks, layout.ranks // layout.pp)
    return [first + place for first in stages for place in range(layout.tp * layout.ep)]


def compile_rank(config: Config, device_name: str, world: World) -> Compiled:
    """Takes a step whose results mean nothing. Needs a fresh process."""
    open_console(world.is_main)
    backend, alone = choose_backend(device_name), World()
    setup = decide(config, backend, world, open_tokenizer(config.data))
    device = backend.start(alone)
    join_fake_group(setup.layout, world.rank, device.type)
    backend.prepare(setup, config.data.isolate_documents, alone, device)
    mesh = setup.mesh(device)
    samples = open_data(config, setup.model, None).train
    step = TrainStep(setup, config.optimizer, backend, mesh)
    for weight in step.model.weights.values():
        weight.local.fill_(0.01)
    if not backend.gates_on_device:  # or junk gradients would skip the update, and its kernels
        update = step.optimizer.step
        step.optimizer.step = lambda gradients, lr, divisor, skip: update(
            gradients, lr, divisor, torch.zeros(())
        )
    loader = Loader(mesh, setup.micro_batch, setup.accumulation, backend.pins_memory)
    (share,) = loader.shares(samples, [range(loader.capacity)])
    results = Results(config.train.max_non_finite, config.run_dir)
    results.add(1, step(share, config.optimizer.lr).new_zeros(2))
    results.read()  # which has an operator of its own
    if config.eval.every and not config.data.synthetic:
        step.evaluate(share)
    backend.synchronize()  # Neuron compiles in the background
    return compiled_so_far(backend)
