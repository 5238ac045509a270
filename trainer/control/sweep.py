"""`--multirun`: trains each point of a sweep in fresh processes, then sets them side by side."""

import argparse
import os
import shlex
from pathlib import Path
from urllib.parse import quote

from ...common.errors import UserError
from ..reporting.console import log, open_console, show_table
from ..reporting.records import curve
from ..settings.compose import compose, sweep, to_yaml
from ..world import World
from .exits import MISTAKE, show_mistake
from .spawn import run_processes


def run_sweep(arguments: argparse.Namespace, world: World) -> int:
    if world.size > 1 or arguments.config_file:
        raise UserError(
            "--multirun starts its own ranks, from a recipe. Run it without torchrun and "
            "--config-file. cluster.ranks_per_node sets the ranks of each point."
        )
    open_console(is_main=True)
    points = sweep(arguments.overrides)
    fixed = set(points[0]).intersection(*points) if points[1:] else ()
    configs = {
        ",".join(word for word in point if word not in fixed): compose(point, arguments.config_dir)
        for point in points
    }
    if len({config.run_dir for config in configs.values()}) < len(configs):
        for label, config in configs.items():
            config.run.dir = str(config.run_dir / quote(label, safe="=,+"))

    worst, outcomes = 0, {}
    for number, (label, config) in enumerate(configs.items(), 1):
        log.info(f"Sweep {number} of {len(configs)}: {label}")
        if arguments.cfg:
            log.info(to_yaml(config))
            continue
        try:
            code, was_signalled = run_processes(config, [{}])
        except UserError as mistake:  # such as a rate that diverges, which a sweep is there to find
            show_mistake(mistake)
            code, was_signalled = MISTAKE, False
        worst = worst or code
        outcome = "failed" if code else _last_loss(config.run_dir)
        outcomes[label] = f"{outcome:<36}  {config.run_dir}"
        if was_signalled:
            break
    if outcomes:
        parent = os.path.commonpath([config.run_dir.absolute() for config in configs.values()])
        show_table(outcomes | {"curves": f"tensorboard --logdir {shlex.quote(parent)}"})
    return worst


def _last_loss(folder: Path) -> str:
    for key, name in (("eval_loss", "held-out loss"), ("loss", "loss")):
        if points := curve(folder, key):
            return "{} {:.4f} at step {:,}".format(name, *points[-1])
    return "no steps"
