"""`myelin prepare`: tokenizes a run's data ahead of time, and shows its samples."""

import argparse
from itertools import groupby

import numpy as np

from ..common.errors import UserError
from ..data.samples import IGNORE
from ..data.tokenizer import Tokenizer
from ..trainer.inputs import open_text, open_tokenizer, with_epochs_as_steps
from ..trainer.reporting import console
from ..trainer.settings.arguments import add_config_arguments, read_config

_OPEN, _CLOSE = "⟦", "⟧"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--show", type=int, metavar="N", help="print N samples, with their targets marked"
    )
    parser.add_argument(
        "--step", type=int, metavar="K", help="print the samples of step K, not the first ones"
    )


def run(arguments: argparse.Namespace) -> int:
    if (arguments.show or 0) < 0 or (arguments.step is not None and arguments.step < 1):
        raise UserError("--show counts samples, and --step counts from 1.")
    config = read_config(arguments)
    console.open_console(is_main=True)
    if not (tokenizer := open_tokenizer(config.data)):
        console.log.info("This run's data is synthetic, so there is nothing to prepare.")
        return 0
    data = open_text(config, tokenizer)
    train = with_epochs_as_steps(config, data).train
    samples, batch = train.steps * train.global_batch, train.global_batch
    epochs = f"; {samples / data.epoch_size:.3g} epochs" if data.epoch_size else ""
    console.log.info(f"Ready: {data.description}{epochs}")

    if (arguments.step or 1) > train.steps:
        raise UserError(f"--step {arguments.step} lies past the run's last, {train.steps}.")
    first = ((arguments.step or 1) - 1) * batch
    count = arguments.show if arguments.show is not None else batch * bool(arguments.step)
    for index in range(first, min(first + count, samples)):
        sample = data.train.read([index])
        step, place = divmod(index, batch)
        title = f"step {step + 1}, sample {place + 1}"
        print(f"\n{title}: {sample.target_count:,} {_OPEN}targets{_CLOSE}")
        row = {name: rows[0] for name, rows in sample.arrays.items()}
        cuts = np.unique(row.get("starts", 0))[1:]  # between documents that cannot see each other
        documents = zip(np.split(row["inputs"], cuts), np.split(row["targets"], cuts), strict=True)
        print(*filter(None, (_marked(*pair, tokenizer) for pair in documents)), sep="\n····\n")
    return 0


def _marked(inputs: np.ndarray, targets: np.ndarray, tokenizer: Tokenizer) -> str:
    """The text up to the last target. What follows that is padding."""
    is_target = np.append(False, targets != IGNORE)
    ids = np.where(is_target, np.append(0, targets), np.append(inputs, 0)).tolist()
    length = len(np.trim_zeros(is_target, "b"))
    pieces = []
    for is_marked, run in groupby(range(length), key=lambda position: is_target[position]):
        text = tokenizer.backend.decode([ids[i] for i in run], skip_special_tokens=False)
        pieces.append(f"{_OPEN}{text}{_CLOSE}" if is_marked else text)
    # A corpus must not be able to drive the terminal.
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in "".join(pieces))
