"""Requests to stop, steps that are not finite, and ranks that fail."""

import os
import re
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from myelin.trainer.checkpoint.store import Checkpoints
from myelin.trainer.control.non_finite import Results
from myelin.trainer.control.status import read_status
from myelin.trainer.reporting.records import read_metrics
from myelin.trainer.step import TrainStep
from tests.support.runs import assert_identical, losses, saved_steps, state, status, train


def send(number, _share):
    os.kill(os.getpid(), number)


def test_ctrl_c_saves_and_the_same_command_goes_on_exactly(uninterrupted):
    output = train("run", faults={(0, 5): partial(send, signal.SIGINT)})
    assert "Stopped (SIGINT) at step 5" in output
    train("run")
    assert losses("run") == losses(uninterrupted)
    assert_identical(state("run"), state(uninterrupted))


def press_twice(share):
    send(signal.SIGINT, share)
    time.sleep(1.1)
    send(signal.SIGINT, share)


def test_a_second_ctrl_c_quits_at_once():
    train("run", faults={(0, 2): press_twice}, code=130)
    assert (status("run")["state"], saved_steps("run")) == ("stopped", [])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_one_rank_stops_all_at_one_step(number):
    train("run", ranks=2, faults={(1, 5): partial(send, number)})
    assert saved_steps("run") == [4, 6]
    assert (status("run")["state"], status("run")["reason"]) == ("stopped", number.name)


def text():
    Path("a.txt").write_text("".join(f"line {n}\n" for n in range(3000)))
    return ["data=text", "data.path=a.txt", "model.config.vocab_size=512", "eval.every=3"]


def signal_in_the_evaluation(_share):
    evaluate = TrainStep.evaluate
    TrainStep.evaluate = lambda *args: send(signal.SIGTERM, None) or evaluate(*args)


def test_a_signal_does_not_wait_for_an_evaluation():
    output = train("run", *text(), ranks=2, faults={(1, 3): signal_in_the_evaluation})
    assert (status("run")["reason"], saved_steps("run")) == ("SIGTERM", [3])
    assert ["eval_loss" in row for row in read_metrics(Path("run"))] == [True, False, False]
    assert output.index("step  1/12") < output.index("held-out loss")


def touch_the_stop_file(_share):
    Path("run/stop").touch()
    time.sleep(1.1)


def test_stop_files_and_the_time_limit():
    train("run", faults={(0, 2): touch_the_stop_file})
    assert (status("run")["reason"], saved_steps("run")) == ("stop file", [2])

    Path("early").touch()
    train("run", env={"MYELIN_STOP_FILE": "early", "MYELIN_STATUS_FILE": "job.json"})
    assert (status("run")["reason"], saved_steps("run")) == ("MYELIN_STOP_FILE", [2, 3])
    assert read_status(Path("job.json")) == status("run")

    train("run", "train.max_minutes=0", "checkpoint.every=0")
    assert (status("run")["reason"], saved_steps("run")) == ("train.max_minutes", [2, 3, 4])


def spoil(share):
    share.target_count.fill_(torch.nan)


def test_a_step_that_is_not_finite_on_one_rank_changes_nothing_and_is_named():
    settings = ["train.stop_at=7", "checkpoint.every=1", "checkpoint.keep=9", "log.every=100"]
    faults = {(1, n): spoil for n in (2, 4, 5, 6)}
    output = train("run", *settings, "train.max_non_finite=3", ranks=2, faults=faults, code=2)
    assert [n for n in range(1, 8) if f"Step {n} was skipped" in output] == [2, 4, 5, 6]
    assert "train.skip=4-6" in status("run")["reason"]
    assert saved_steps("run") == [1, 2, 3, 4, 5]
    assert_identical(state("run/checkpoints/step-2"), state("run/checkpoints/step-1"))
    assert state("run")["optimizer.updates"] == 2


def test_results_are_not_read_between_log_lines():
    results = Results(max_non_finite=5, run_dir=Path("run"))
    for step in range(1, 101):
        results.add(step, torch.zeros(2, device="meta"))
    with pytest.raises(NotImplementedError, match="meta"):
        results.read()


def test_results_come_to_the_host_together_and_in_order(monkeypatch):
    results, copies, tolist = (
        Results(max_non_finite=2, run_dir=Path("run")),
        [],
        torch.Tensor.tolist,
    )
    monkeypatch.setattr(torch.Tensor, "tolist", lambda t: copies.append(t.shape) or tolist(t))
    for step in range(1, 131):
        results.add(step, torch.tensor([step, torch.nan if step == 129 else 1]))
    assert results.read() == (130, 1)
    assert copies == [(64, 2)] * 3


def fail(_share):
    raise MemoryError("no room on the device")


def test_a_rank_that_fails_is_named_and_the_save_under_way_is_kept():
    train("run", ranks=2, faults={(1, 5): fail}, code=1)
    assert status("run")["state"] == "crashed"
    assert status("run")["reason"].startswith("on rank 1: MemoryError")
    assert saved_steps("run") == [4] and status("run")["saved_step"] == 4


def hang(_share):
    time.sleep(600)


@pytest.mark.parametrize(
    ("rank", "fault", "blame"),
    [
        (1, hang, r"rank 1 hung at File .*test_faults.py.* in hang"),
        pytest.param(
            0, partial(send, signal.SIGSTOP), "no answer from rank 0", marks=pytest.mark.slow
        ),
    ],
)
def test_a_hung_rank_ends_the_job_and_is_named(rank, fault, blame):
    quick = ["run.hang_seconds=5", "checkpoint.every=0"]
    output = train("run", *quick, ranks=2, faults={(rank, 3): fault}, code=1)
    assert re.search(blame, output), output
    assert status("run")["state"] == "crashed" and re.search(blame, status("run")["reason"])


def hang_in(owner, method, _share):
    setattr(owner, method, lambda *_: hang(None))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "fault"),
    [
        (3, partial(hang_in, TrainStep, "evaluate")),
        (1, hang),
        (3, partial(hang_in, Checkpoints, "save")),
    ],
    ids=["evaluation", "first step", "save"],
)
def test_a_hang_outside_the_ordinary_steps_is_named_too(step, fault):
    output = train("run", *text(), "run.hang_seconds=3", ranks=2, faults={(1, step): fault}, code=1)
    assert "rank 1 hung at" in output and "in hang" in output
