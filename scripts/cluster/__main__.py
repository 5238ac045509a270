"""What a batch script starts, with the settings on standard input, and what srun starts."""

import sys
from pathlib import Path

from ...trainer.control.exits import exit_now, reporting_mistakes
from ...trainer.settings.compose import load
from .. import cli
from . import node
from .attempt import Attempt
from .supervisor import supervise

with reporting_mistakes():
    match sys.argv[1:]:
        case ["prepare"]:
            cli.main(["prepare", "--config-file", "/dev/stdin"])
        case ["supervise"]:
            exit_now(supervise(load(Path("/dev/stdin"))))
        case ["check", folder, number]:
            node.check(Attempt(Path(folder), int(number)))
        case ["train", folder, number]:
            node.train(Attempt(Path(folder), int(number)))
        case _:
            sys.exit("This is run by the script that `myelin submit` writes.")
