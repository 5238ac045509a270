"""The `myelin` command. A subcommand is a module here with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from ..trainer.control.exits import exit_now, reporting_mistakes

# Listed rather than imported, so that `--help` is instant.
COMMANDS = {
    "train": "Train a recipe. The same command again resumes it.",
    "plan": "Check that a run fits a cluster and stays fast there, without one.",
    "precompile": "Fill the compile cache.",
    "prepare": "Tokenize a run's data ahead of time.",
    "submit": "Submit a run to Slurm.",
    "export": "Write a run's model as a Hugging Face folder, and check it.",
    "verify": "Compare Myelin's implementation of a model with transformers'.",
    "generate": "Sample text from a run or a model.",
    "bench": "Time workloads on this hardware.",
    "doctor": "Check this node or allocation.",
}


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="myelin",
        description="Native PyTorch training for AWS Trainium, NVIDIA GPUs and CPUs.",
        epilog="\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    if words == ["--version"]:
        from importlib.metadata import version

        return print(f"myelin {version('myelin-train')}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below")
    name = parser.parse_args(words[:1] or ["--help"]).command

    from ..trainer.settings.arguments import parse

    command = import_module(f".{name}", __package__)
    parser = argparse.ArgumentParser(prog=f"myelin {name}", description=COMMANDS[name])
    command.add_arguments(parser)
    with reporting_mistakes():
        exit_now(command.run(parse(parser, words[1:])))
