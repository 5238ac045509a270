"""The entry point. Composes the config, sets the environment, and only then imports torch."""

import argparse
from collections.abc import Sequence

from .backends.choice import choose_backend
from .control.exits import exit_now, reporting_mistakes
from .settings.arguments import add_config_arguments, parse, read_config
from .world import World


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a recipe. The same command resumes it.")
    add_arguments(parser)
    with reporting_mistakes():
        exit_now(run(parse(parser, argv)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--multirun", "-m", action="store_true", help="run each point of a sweep: seed=1,2,3"
    )
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the settings and stop")
    parser.epilog = "--cfg job lists every setting; docs/configuration.md explains them."


def run(arguments: argparse.Namespace) -> int:
    from .control.spawn import rank_environments, run_processes
    from .control.sweep import run_sweep
    from .settings.compose import to_yaml

    world = World.from_environment()
    if arguments.multirun:
        return run_sweep(arguments, world)
    config = read_config(arguments)
    if arguments.cfg:
        print(to_yaml(config) if world.is_main else "", end="")
        return 0
    backend = choose_backend(config.device)
    if world.local_size == 1:
        ranks = config.cluster.ranks_per_node or backend.device_count()
        if ranks > 1:
            return run_processes(config, rank_environments(world, ranks))[0]

    from .job import open_job
    from .loop import train

    with open_job(config, backend, world) as job:
        train(job)
    return 0
