"""The entry point. Composes the config, sets the environment, and only then imports torch."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..common.errors import UserError
from .backends.choice import choose_backend
from .config import Config
from .control.exits import exit_now, reporting_mistakes
from .settings.arguments import add_config_arguments, read_config
from .world import World


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description="Train a recipe. The same command again resumes it.",
        epilog="--cfg job lists every setting; docs/configuration.md explains them.",
    )
    add_arguments(parser)
    with reporting_mistakes():
        exit_now(run(parser.parse_intermixed_args(argv)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--multirun", "-m", action="store_true", help="run each point of a sweep: seed=1,2,3"
    )
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the settings and stop")


def run(arguments: argparse.Namespace) -> int:
    from .control.spawn import rank_environments, run_processes
    from .settings.compose import to_yaml

    world = World.from_environment()
    if arguments.multirun:
        return _run_sweep(arguments, world)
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


def _run_sweep(arguments: argparse.Namespace, world: World) -> int:
    from .control.spawn import run_processes
    from .settings.compose import compose, sweep, to_yaml

    if world.size > 1:
        raise UserError(
            "--multirun starts its own ranks. Run it without torchrun, and set "
            "cluster.ranks_per_node if a point needs more than one rank per accelerator."
        )
    points = sweep(arguments.overrides)
    configs: list[Config] = [compose(point, arguments.config_dir) for point in points]
    if len({config.run_dir for config in configs}) < len(configs):
        for number, config in enumerate(configs):
            config.run.dir = str(Path(config.run_dir, str(number)))
    worst = 0
    for number, (point, config) in enumerate(zip(points, configs, strict=True), 1):
        print(f"Sweep {number} of {len(points)}: {' '.join(point)}", flush=True)
        if arguments.cfg:
            print(to_yaml(config))
            continue
        code, was_signalled = run_processes(config, [{}])
        worst = worst or code
        if was_signalled:
            break
    return worst
