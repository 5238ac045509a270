"""The commands as a user types them, through the real torchrun."""

import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

from myelin.trainer.control.spawn import threads_per_rank
from myelin.trainer.reporting.records import read_metrics
from myelin.trainer.reporting.report import _best
from tests.support.ranks import ROOT, myelin
from tests.support.steps import SMALL

TRAIN = str(ROOT / "train.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
TORCHRUN += ["--local-addr", "127.0.0.1"]
METRICS = {"step", "loss", "grad_norm", "lr", "steps_per_s", "tokens_per_s", "mfu", "memory_gib"}


def run(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_tiny_learns_real_text_under_torchrun():
    settings = [
        "device=cpu",
        "train.steps=20",
        "train.global_batch=4",
        "log.every=5",
        "run.dir=run",
    ]
    finished = run(*TORCHRUN, TRAIN, *settings)
    assert finished.returncode == 0, finished.stdout
    assert "Warning" not in finished.stdout
    assert finished.stdout.count("FSDP 2") == finished.stdout.count("A sample:") == 1

    rows = read_metrics(Path("run"))
    assert [row["step"] for row in rows] == [1, 5, 10, 15, 20]
    assert all(row.keys() >= METRICS and row["mfu"] is None for row in rows)
    assert rows[-1]["eval_loss"] < rows[0]["eval_loss"] - 1
    assert Path("run/checkpoints/step-20").is_dir()

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    curve = EventAccumulator("run/tensorboard").Reload().Scalars("loss/train")
    assert [point.value for point in curve] == pytest.approx([row["loss"] for row in rows])


def test_under_torchrun_a_mistake_is_said_once_and_last():
    finished = run(*TORCHRUN, TRAIN, "device=cpu", "parallel.tp=3")
    assert finished.returncode != 0
    assert finished.stdout.count("myelin: error:") == 1
    assert "parallel.tp=3 needs" in finished.stdout.strip("=\n ").splitlines()[-1]
    assert f'File "{ROOT}/train' not in finished.stdout
    assert not Path("outputs").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.path=nowhere.txt", "nowhere.txt"),
        ("recipe=llama70b data=synthetic", "70.55B parameters) does not fit"),
        ("recipe=mlp data=text data.path=x data.tokenizer=bytes", "does not read text"),
        ("model.config.vocab_size=100", "has 258 tokens, but the model's vocab_size is 100"),
    ],
)
def test_a_mistake_ends_in_one_message_before_any_work(overrides, message):
    finished = myelin("train", "device=cpu", *overrides.split(), check=False)
    assert finished.code == 2
    (line,) = finished.output.splitlines()
    assert message in line
    assert not Path("outputs").exists()


def test_mlp_ends_with_its_speed_and_neither_saves_nor_resumes():
    for _ in range(2):
        last_line = myelin("train", "recipe=mlp", "device=cpu").output.splitlines()[-1]
        assert re.search(r"Over 50 timed steps: .* [\d,.]+ train-steps/s$", last_line)
    assert not list(Path("outputs").glob("*/checkpoints/step-*"))


def test_a_terminal_gets_a_progress_bar():
    screen, terminal = pty.openpty()
    command = [sys.executable, TRAIN, "recipe=mlp", "device=cpu"]
    with subprocess.Popen(command, stdout=terminal, env=os.environ | {"TERM": "xterm"}) as child:
        os.close(terminal)
        shown = b""
        while b"train-steps/s" not in shown:
            shown += os.read(screen, 4096)
    assert child.returncode == 0
    assert b"ETA" in shown


def test_a_sweep_outlives_a_point_that_diverges_and_ends_with_a_table():
    words = [*SMALL, "train.steps=3", "train.max_non_finite=1", "run.dir=sweep"]
    finished = myelin("train", "--multirun", *words, "optimizer.lr=1e30,0.01", check=False)
    assert finished.code == 2 and "were not finite" in finished.output
    diverged, trained, curves = finished.output.strip().splitlines()[-3:]
    assert diverged.split() == ["optimizer.lr=1e+30", "failed", "sweep/optimizer.lr=1e+30"]
    loss = read_metrics(Path("sweep/optimizer.lr=0.01"))[-1]["loss"]
    assert f"loss {loss:.4f} at step 3" in trained
    assert curves.endswith(f"tensorboard --logdir {Path('sweep').absolute()}")


def test_options_that_other_trainers_take_are_pointed_to_settings():
    assert "KEY=VALUE, with no dashes" in myelin("train", "--lr", "1", check=False).output


def test_the_summary_says_when_a_run_has_overfitted():
    assert _best([(2.0, 1), (1.5, 2), (1.51, 3)]) == "1.5000, at step 2"
    assert "risen to 2.7000, so use fewer steps" in _best([(1.5, 2), (2.7, 3)])


def test_text_that_the_locale_lacks_is_escaped(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "caf\\xe9" in run(sys.executable, TRAIN, "run.dir=café", "--cfg", "job").stdout


def test_settings_and_help_need_no_torch():
    for words in (["--help"], ["train", "recipe=llama8b", "--cfg", "job"]):
        finished = run(sys.executable, "-X", "importtime", "-m", "myelin.scripts", *words)
        assert finished.returncode == 0
        assert not re.search(r"\| +(torch|datasets|transformers)$", finished.stdout, re.M)


@pytest.mark.slow
def test_wandb_receives_the_metrics():
    pytest.importorskip("wandb")
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": Path.cwd()}
    myelin("train", *SMALL, "train.steps=2", "log.wandb=demo", "run.dir=run", env=env)
    (record,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert b"loss/train" in record.read_bytes()


def test_ranks_share_only_the_cores_that_the_job_may_use(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 192)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert threads_per_rank(4) == 2
