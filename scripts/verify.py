"""`myelin verify`: compares our implementation of a model with that of `transformers`."""

import argparse
import json
from dataclasses import asdict

from ..common.errors import UserError
from ..models.formats.record import read_record
from .options import add_device, within


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub id or a Hugging Face folder")
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="read only the config, and say whether the model is native or what it lacks",
    )
    parser.add_argument("--tokens", type=within(int, 1), default=64, help="to generate (64)")
    parser.add_argument(
        "--layers", type=within(int, 1), help="compare only the first few; by default all that fit"
    )
    add_device(parser, "cpu")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    from ..trainer.backends.choice import choose_backend

    backend = choose_backend(arguments.device)

    from ..models.shape import native_lacks
    from ..trainer.saved.loaded import Saved
    from ..trainer.world import World

    if read_record(arguments.model):
        raise UserError(
            f"{arguments.model} is a run, which transformers cannot open. "
            "`myelin export` converts it, and makes this comparison."
        )
    saved = Saved(arguments.model)
    blueprint = saved.model.blueprint
    lacks = native_lacks(blueprint.fields)
    facts = {"model": saved.name, "implementation": blueprint.implementation, "lacks": lacks}
    report = f"{saved.name} is native: {saved.model.description.removeprefix('native ')}."
    if lacks:
        report = (
            f"{saved.name} is not native: the decoder lacks {', '.join(lacks)}. "
            "It trains through transformers' own code."
        )
    if not arguments.dry_run:
        from ..trainer.saved.comparison import compare

        device = backend.start(World())
        result = compare(saved, saved.name, arguments.tokens, device, depth=arguments.layers)
        facts |= asdict(result) | {"passed": result.passed}
        report += f"\n{result}"
    print(json.dumps(facts, indent=2) if arguments.json else report)
    return 0 if facts.get("passed", True) else 1
