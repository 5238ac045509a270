"""`myelin bench`: times recipes through the real trainer, and the hardware under them."""

import argparse
import json
import math
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..common.errors import UserError, suggest
from ..trainer.backends.choice import choose_backend
from ..trainer.bench.request import HARDWARE, Request
from ..trainer.bench.table import heading, result_lines
from ..trainer.control.exits import exit_now
from ..trainer.control.spawn import rank_environments, run_module
from ..trainer.settings.recipes import recipe_names
from ..trainer.world import World


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="WORKLOAD | KEY=VALUE",
        help=f"any recipe, or {', '.join(HARDWARE)} (by default mlp and these), and settings for "
        "all of them: llama1b train.global_batch=8",
    )
    parser.add_argument(
        "--config-dir", "-cd", metavar="DIR", help="folder with your own recipe/NAME.yaml files"
    )
    parser.add_argument("--windows", type=int, default=5, metavar="N", help="timed windows (5)")
    parser.add_argument(
        "--seconds", type=float, default=1, metavar="S", help="least length of a window (1)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    world = World.from_environment()
    requests = _requests(arguments, world)
    configs = [request.config() for request in requests]
    backend = choose_backend(configs[0].device)
    local_ranks = [
        1 if world.local_size > 1 else config.cluster.ranks_per_node or backend.device_count()
        for config in configs
    ]
    if world.size * local_ranks[-1] == 1 and "collectives" in requests[-1].workloads:
        if "collectives" in arguments.words:
            raise UserError("collectives needs 2 ranks or more. Add cluster.ranks_per_node=2.")
        requests[-1].workloads.remove("collectives")

    report: dict[str, Any] = {"format": 1, "results": []}
    for request, ranks in zip(requests, local_ranks, strict=True):
        if len(requests) == ranks == 1:
            from ..trainer.bench.measure import measure

            part = measure(request, backend, world)
        else:
            part = _in_fresh_processes(request, world, ranks)
        if not world.is_main:
            continue
        if not arguments.json:
            blocks = [result_lines(result) for result in part["results"]]
            if not report["results"]:
                blocks.insert(0, heading(part["hardware"], part["versions"], request.windows))
            print(*("\n".join(block) + "\n" for block in blocks), sep="\n", flush=True)
        report = part | report | {"results": report["results"] + part["results"]}
    if arguments.json and world.is_main:
        print(json.dumps(report, indent=2))
    return 0


def _requests(arguments: argparse.Namespace, world: World) -> list[Request]:
    """One for each recipe, so that none inherits another's peak memory, then the hardware's."""
    if arguments.windows < 1 or not 0 < arguments.seconds < math.inf:
        raise UserError("--windows and --seconds must be more than 0.")
    words = [word.removeprefix("recipe=") for word in arguments.words]
    names = list(dict.fromkeys(word for word in words if "=" not in word)) or ["mlp", *HARDWARE]
    known = [*HARDWARE, *recipe_names(arguments.config_dir)]
    if unknown := next((name for name in names if name not in known), None):
        raise UserError(f"There is no workload '{unknown}'. {suggest(unknown, known)}")
    overrides = [word for word in words if "=" in word]
    whole = Request(names, overrides, arguments.config_dir, arguments.windows, arguments.seconds)
    recipes = [[name] for name in names if name not in HARDWARE]
    if world.size == 1:
        hardware = [name for name in names if name in HARDWARE]
        return [replace(whole, workloads=group) for group in [*recipes, hardware] if group]
    if len(recipes) > 1:
        raise UserError("Under torchrun, myelin bench times one recipe a launch. Name just one.")
    return [whole]


def _in_fresh_processes(request: Request, world: World, ranks: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="myelin-") as folder:
        file = Path(folder, "bench.json")
        file.write_text(json.dumps(asdict(request)))
        environments = rank_environments(world, ranks) if ranks > 1 else [{}]
        code, _ = run_module(["myelin.trainer.bench", file], environments)
        report = json.loads(file.read_bytes())
    if code:
        print(f"myelin: timing {', '.join(request.workloads)} failed", file=sys.stderr)
        exit_now(code)
    return report
