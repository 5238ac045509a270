"""The drivers under benchmarks/ still run their peers. Nothing here asserts on time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from myelin.trainer.settings.compose import compose
from tests.support.ranks import ROOT, myelin

BENCHMARKS = ROOT / "benchmarks"


def driver(name, *words):
    command = [sys.executable, BENCHMARKS / name, *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=900)


@pytest.mark.parametrize("shape", sorted(file.stem for file in BENCHMARKS.glob("recipe/*.yaml")))
def test_every_shape_composes_for_one_device(shape):
    config = compose([f"recipe={shape}", "data=synthetic"], str(BENCHMARKS))
    assert config.cluster.ranks_per_node == 1
    assert config.train.global_batch % (config.train.micro_batch or 1) == 0


@pytest.mark.slow
def test_peers_train_the_same_shape():
    pytest.importorskip("torchtitan")
    words = ["small-2k", "model.config.num_hidden_layers=1", "data.seq_len=8"]
    words += ["train.micro_batch=4", "--peers=s.tuned|titan$", "--windows=1", "--seconds=0.001"]
    done = driver("pretraining.py", *words, "--device=cpu", "--json=figures.json")
    assert done.returncode == 0, done.stdout + done.stderr
    figures = json.loads(Path("figures.json").read_text())["small-2k"]
    assert list(figures) == ["myelin", "transformers+tuned", "torchtitan"]
    for rates in (figure["rates"] for figure in figures.values()):
        assert rates["tokens_per_s"]["median"] == pytest.approx(64 * rates["steps_per_s"]["median"])
    assert done.stdout.count("x its speed") == 2


@pytest.mark.slow
def test_torchtitan_accepts_the_options_of_its_gpu_figures(monkeypatch):
    parser = pytest.importorskip("torchtitan.config").ConfigManager
    monkeypatch.syspath_prepend(BENCHMARKS)
    from peers import PEERS

    job = parser().parse_args(PEERS["torchtitan-compact-float8"].keywords["options"].split())
    assert job.model.converters == ["quantize.linear.float8"]
    assert job.quantize.linear.float8.filter_fqns == ["output"]
    assert (job.training.dtype, job.activation_checkpoint.mode) == ("bfloat16", "full")
    assert job.compile.enable and set(job.compile.components) == {"model", "loss"}


@pytest.mark.slow
def test_all_of_llama_8b_is_planned_to_fit_one_h100(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from pretraining import CONTESTS

    (settings,), _ = CONTESTS["cuda"]["8b"]
    words = ["recipe=8b", "data=synthetic", "device=cuda", *settings.split()]
    assert "PASSES" in myelin("plan", f"--config-dir={BENCHMARKS}", *words).output


@pytest.mark.slow
def test_a_loss_that_is_not_reached_is_not_called_a_win():
    words = ["data.held_out=8", "train.global_batch=4", "data.seq_len=32", "--steps=30"]
    done = driver("time_to_loss.py", *words, "--device=cpu", "--rates=2e-3", "--shares", "0.1", "1")
    assert done.returncode == 0, done.stdout + done.stderr
    peer, too_short, enough, verdict = done.stdout.splitlines()
    losses = [float(line.split()[-1]) for line in (enough, peer, too_short)]
    assert losses == sorted(losses)
    assert verdict.endswith("sooner.")


@pytest.mark.slow
def test_low_precision_is_compared_with_bf16_on_the_same_seed():
    words = ["data.held_out=8", "train.global_batch=2", "data.seq_len=32", "optimizer.lr=1e-3"]
    done = driver("low_precision.py", *words, "--steps=5", "--seeds=1")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split() for line in done.stdout.splitlines()]
    assert [row[0] for row in rows] == ["bf16", "fp32", "fp8", "compact"]
    for _, loss, *_, mean in rows:
        change = float(loss) / float(rows[0][1]) - 1
        assert float(mean.rstrip("%")) / 100 == pytest.approx(change, abs=1e-4)
    assert len({row[1] for row in rows}) > 1
