"""Options that several subcommands share."""

import argparse
from collections.abc import Callable
from typing import Any


def add_device(parser: argparse.ArgumentParser, default: str) -> None:
    choices = ["auto", "cpu", "cuda", "neuron"]
    parser.add_argument("--device", choices=choices, default=default, help=f"default: {default}")


def add_implementation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--implementation",
        default="auto",
        metavar="FILE.py:CLASS",
        help="your own class, if the model is one",
    )


def within(kind: type, least: float, most: float = 2**53) -> Callable[[str], Any]:
    """An argparse `type` for a bounded number."""

    def number(text: str) -> Any:
        if not least <= (value := kind(text)) <= most:
            bound = f"at most {most}" if value > most else f"at least {least}"
            raise argparse.ArgumentTypeError(f"{text} is out of range: use {bound}")
        return value

    return number
