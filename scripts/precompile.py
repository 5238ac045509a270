"""`myelin precompile`: fills the compile cache, on one machine, for a run on any cluster."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from ..common.errors import UserError
from ..trainer.backends.choice import NEFF_CACHE, choose_backend, compile_without_running
from ..trainer.backends.instances import expected_device, first_rank
from ..trainer.control.spawn import threads_per_rank
from ..trainer.settings.arguments import add_config_arguments, read_config
from ..trainer.world import World


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.epilog = (
        "Give the run's own overrides, with cluster.instance (this machine) and cluster.nodes (1). "
        "For Trainium, this machine needs the Neuron SDK but no device."
    )


def run(arguments: argparse.Namespace) -> int:
    if World.from_environment().size > 1:
        raise UserError("myelin precompile plays every rank itself. Run it without torchrun.")
    config = read_config(arguments)
    device, instance = expected_device(config.device, config.cluster.instance)
    compile_without_running(instance)
    backend = choose_backend(device)

    from ..trainer.inputs import open_tokenizer
    from ..trainer.precompile import compile_rank, distinct_ranks
    from ..trainer.reporting.compile_watch import describe
    from ..trainer.setup import decide

    world = first_rank(config.cluster, instance, backend.device_count())
    setup = decide(config, backend, world, open_tokenizer(config.data))
    if not (setup.execution.compile or backend.compiles_each_op):
        raise UserError(f"This run compiles nothing on device={backend.name}. Add compile=true.")
    order = backend.rank_order(setup.layout) or range(world.size)
    ranks = [order[place] for place in distinct_ranks(setup.layout)]
    print(f"Compiling for {setup.layout}, as {len(ranks)} of its {world.size} ranks.", flush=True)
    if world.local_size > 1:  # inductor's CPU kernels are built for a number of threads
        os.environ.setdefault("OMP_NUM_THREADS", str(threads_per_rank(world.local_size)))
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as pool:
        for rank in ranks:
            work = pool.submit(compile_rank, config, backend.name, replace(world, rank=rank))
            print(f"Rank {rank}: {describe(work.result())}.", flush=True)
    cache = os.environ[NEFF_CACHE if backend.compiles_each_op else "TORCHINDUCTOR_CACHE_DIR"]
    print(f"The cache is {cache}. Every node of the run must see it.")
    return 0
