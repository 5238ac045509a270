"""The command line that every command taking OVERRIDES shares."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ...common.errors import UserError
from ..config import Config


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="recipe=llama8b train.steps=100 ..."
    )
    parser.add_argument(
        "--config-dir", "-cd", metavar="DIR", help="folder with your own recipe/NAME.yaml files"
    )
    parser.add_argument(
        "--config-file", metavar="FILE", help="a run's config.yaml, in place of a recipe"
    )


def parse(parser: argparse.ArgumentParser, words: Sequence[str] | None) -> argparse.Namespace:
    arguments, unknown = parser.parse_known_intermixed_args(words)
    if unknown:
        hint = ". A setting is KEY=VALUE, with no dashes." if "overrides" in arguments else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    return arguments


def read_config(arguments: argparse.Namespace) -> Config:
    from .compose import compose, load  # not for --help

    if not arguments.config_file:
        return compose(arguments.overrides, arguments.config_dir)
    if arguments.overrides:
        raise UserError("--config-file holds every setting. Edit it, or leave it out.")
    return load(Path(arguments.config_file))
