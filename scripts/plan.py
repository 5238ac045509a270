"""`myelin plan`: checks that a run fits a cluster and stays fast there, without one."""

import argparse
import json
import math

from ..common.errors import UserError
from ..trainer.backends.instances import expected_device
from ..trainer.settings.arguments import add_config_arguments, read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.epilog = (
        "cluster.instance (trn2.48xlarge) and cluster.nodes (1) name the cluster. Exits 1 if the "
        "run would not fit, not be legal, or breach one of Trainium's rules."
    )
    parser.add_argument(
        "--search", action="store_true", help="rank the layouts and settings that fit"
    )
    parser.add_argument("--price", type=float, help="of one node for an hour, to estimate cost")
    parser.add_argument(
        "--efficiency",
        type=float,
        metavar="SHARE",
        help="of peak FLOP/s that the time estimate assumes while computing (0.4)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    price, efficiency = arguments.price, arguments.efficiency
    if price is not None and not 0 < price < math.inf:
        raise UserError(f"--price {price:g} must be more than 0.")
    if efficiency is not None and not 0 < efficiency <= 1:
        raise UserError(f"--efficiency {efficiency:g} must be over 0 and at most 1, as in 0.35.")
    config = read_config(arguments)
    expected_device(config.device, config.cluster.instance)  # a typo need not wait for torch

    from ..trainer.backends.target import find_target
    from ..trainer.plan import planner, search, show, speed

    efficiency = efficiency or speed.EFFICIENCY
    if arguments.search:
        target = find_target(config)
        typed = {override.lstrip("+").partition("=")[0] for override in arguments.overrides}
        found = config, target, search.search(config, target, typed, efficiency, price)
        document, text = show.search_document(*found), show.search_as_text(*found)
    else:
        plan = planner.make_plan(config, efficiency, price)
        document, text = show.plan_document(plan), show.as_text(plan)
    print(json.dumps(document, indent=2) if arguments.json else text)
    return 0 if document["passes"] else 1
