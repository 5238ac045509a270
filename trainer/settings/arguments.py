"""The command line that every command taking OVERRIDES shares."""

import argparse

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


def read_config(arguments: argparse.Namespace) -> Config:
    from pathlib import Path

    from ...common.errors import UserError
    from .compose import compose, load

    if not arguments.config_file:
        return compose(arguments.overrides, arguments.config_dir)
    if arguments.overrides:
        raise UserError("--config-file holds every setting. Edit it, or leave it out.")
    return load(Path(arguments.config_file))
