"""Whole runs of a tiny model through the real command, with faults put in at chosen steps."""

import itertools
import json
import os
from pathlib import Path

import torch

from myelin.trainer.checkpoint.format import saved_checkpoints
from myelin.trainer.checkpoint.reader import open_checkpoint
from myelin.trainer.reporting.records import read_metrics
from tests.support.ranks import launch
from tests.support.steps import SMALL

TWELVE_STEPS = [
    *SMALL,
    "device=cpu",
    "train.steps=12",
    "log.every=1",
    "checkpoint.every=4",
    "checkpoint.keep=3",
]


def train(folder, *overrides, ranks=1, faults=None, code=0, **options):
    """`faults` maps (rank, n) to a function of the share, called before this attempt's nth step."""
    words = ["train", *TWELVE_STEPS, f"run.dir={folder}", *overrides]
    finished = launch(ranks, _train, words, faults or {}, **options)
    assert code is None or finished.code == code, finished.output
    assert code not in (0, 2) or "Traceback" not in finished.output, finished.output
    return finished.output


def _train(words, faults):
    from myelin.scripts.cli import main
    from myelin.trainer.step import TrainStep

    call, counter, rank = TrainStep.__call__, itertools.count(1), int(os.environ["RANK"])

    def faulty(self, share, *rest):
        faults.get((rank, next(counter)), lambda _: None)(share)
        return call(self, share, *rest)

    TrainStep.__call__ = faulty
    main(words)


def status(folder):
    return json.loads(Path(folder, "status.json").read_text())


def saved_steps(folder):
    return list(saved_checkpoints(Path(folder)))


def losses(folder):
    return [(row["step"], row["loss"]) for row in read_metrics(Path(folder))]


def state(path):
    checkpoint = open_checkpoint(path)
    return {name: checkpoint.read(name) for name in checkpoint.tensors}


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []


def contents(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {file.relative_to(folder): file.read_bytes() for file in files if file.name != ".lock"}
