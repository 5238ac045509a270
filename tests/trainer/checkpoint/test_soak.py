"""100 kills at random moments, each followed by the same command, lose and change nothing."""

import multiprocessing
import os
import random
import signal
import time
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest

from myelin.scripts.cli import main
from myelin.trainer.reporting.records import read_metrics
from tests.support.ranks import run_ranks
from tests.support.runs import TWELVE_STEPS, assert_identical, losses, state, status

KILLS, RANKS, STEPS = 100, 2, 300
COMMAND = [
    "train",
    *TWELVE_STEPS,
    "data=text",
    "data.path=corpus.txt",
    "model.config.vocab_size=264",
    "model.config.num_hidden_layers=1",
    f"train.steps={STEPS}",
    "eval.every=50",
    "checkpoint.every=2",
    "checkpoint.keep=1",  # a wrong prune would leave nothing
]


def start(folder):
    def rank(number):
        os.environ.update(RANK=str(number), LOCAL_RANK=str(number))
        os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
        main([*COMMAND, f"run.dir={folder}"])

    forks = multiprocessing.get_context("fork")
    ranks = [forks.Process(target=rank, args=(number,)) for number in range(RANKS)]
    for process in ranks:
        process.start()
    return ranks


def finish(ranks):
    for process in ranks:
        process.join()
    return [process.exitcode for process in ranks]


def drafts():
    return set(Path("killed/checkpoints").glob(".draft-*"))


def kill_once(chance, step):
    """Returns when the kill fell, or None if the job was over first."""
    old, ranks = drafts(), start("killed")
    aim, spread = chance.choice([("start", 0.6), ("step", 0.04), ("save", 0.01), ("save", 0.03)])
    while aim != "start" and all(process.is_alive() for process in ranks):
        is_far_enough = len(read_metrics(Path("killed"))) >= step
        if is_far_enough and (aim == "step" or drafts() - old):
            break
        time.sleep(0.004)
    time.sleep(chance.uniform(0, spread))
    for process in ranks:
        process.kill()
    codes = finish(ranks)
    assert set(codes) <= {0, 1, -signal.SIGKILL} and codes[0] != 1, codes  # 1: its peer had gone
    if codes[0]:
        return "in a save" if drafts() - old else "elsewhere"


def soak():
    # Forked from here, with every import done, an attempt starts in a fraction of a second.
    for name in ("myelin.trainer.loop", "myelin.parallel.fsdp", "torch.utils.tensorboard"):
        import_module(name)
    assert finish(start("whole")) == [0] * RANKS
    chance, kills = random.Random(0), Counter()
    while (count := kills.total() - kills[None]) < KILLS:
        kills[kill_once(chance, step=count * 2)] += 1
    assert finish(start("killed")) == [0] * RANKS
    return kills


@pytest.mark.slow
def test_a_hundred_kills():
    Path("corpus.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(1000)))
    (kills,) = run_ranks(1, soak, timeout=1800)
    print(kills)
    assert kills["in a save"] >= 10 and kills["elsewhere"] >= 10
    assert status("killed")["state"] == "finished"
    assert losses("killed") == losses("whole")
    assert_identical(state("killed"), state("whole"))
    assert [path.name for path in Path("killed/checkpoints").iterdir()] == [f"step-{STEPS}"]
