"""Whole runs on the stand-in Neuron device, which counts graphs, cache misses and fallbacks."""

import json
from pathlib import Path

import pytest
import torch

from myelin.common.errors import UserError
from myelin.trainer.reporting.profiling import kind_of
from myelin.trainer.reporting.records import read_metrics
from myelin.trainer.settings.compose import compose
from tests.support.neuron_documents import install_tools, listing, monitor_report
from tests.support.ranks import launch, myelin
from tests.support.steps import SMALL

SHAPE = [word for word in SMALL if not word.startswith(("data=", "model.config.vocab"))]
RUN = [*SHAPE, "device=neuron", "precision=fp32", "run.dir=run", "log.every=1", "train.steps=6"]
RUN += ["data.path=text.txt", "eval.every=4", "checkpoint.every=2"]


@pytest.fixture
def environment(tmp_path):
    Path("text.txt").write_text("\n\n".join(f"Line {i} of the text." for i in range(400)))
    return {"MYELIN_CACHE": tmp_path / "cache"}


def test_nothing_compiles_after_warm_up_even_on_a_resume(environment):
    """The resumed launch first evaluates, saves and decays its learning rate after warm-up."""
    options = {"ranks": 2, "standin": True, "env": environment | {"STANDIN_FALLBACKS": "aten::cat"}}
    first = myelin("train", *RUN, "train.stop_at=2", **options).output
    resumed = myelin("train", *RUN, **options).output
    assert "Compiled 4 graphs" in first and ", 0 cache misses" not in first
    assert "Compiled 4 graphs" in resumed and ", 0 cache misses" in resumed
    assert "CPU fallbacks: aten::cat." in resumed
    assert "after warm-up" not in first + resumed
    rows = read_metrics(Path("run"))
    assert "eval_loss" in rows[3] and "eval_loss" not in rows[2]
    assert {(row["graphs"], row["cpu_fallbacks"]) for row in rows} == {(4, 1)}


def _train_with_faults(words):
    from myelin.scripts.cli import main
    from myelin.trainer.step import TrainStep

    take_step, taken = TrainStep.__call__, []

    def faulty(self, share, lr):
        taken.append(lr)
        if len(taken) == 3:
            torch.ones(11, device="neuron").cumsum(0)
        if len(taken) == 5:  # just after an evaluation
            self.model.module.lm_head.chunk_loss.first_id = 1
        return take_step(self, share, lr)

    TrainStep.__call__ = faulty
    main(words)


def test_late_compiles_are_named_with_their_cause(environment):
    environment |= {"STANDIN_FALLBACKS": "aten::cumsum"}
    finished = launch(
        1, _train_with_faults, ["train", *RUN, "train.stop_at=5"], standin=True, env=environment
    )
    eager, fallback, graph = (s for s in finished.output.splitlines() if "after warm-up" in s)
    assert "eager operators that met a new shape" in eager
    assert fallback.endswith("CPU after warm-up: aten::cumsum")
    assert "models/loss.py" in graph and "first_id == 0" in graph


@pytest.mark.parametrize("device", ["cpu", "neuron"])
def test_profile_captures_just_the_chosen_steps(device):
    words = [*SMALL, f"device={device}", "compile=false", "train.steps=5", "run.dir=run"]
    output = myelin("train", *words, "profile=3-4", standin=device == "neuron").output
    (trace,) = Path("run/profile/step-3").rglob("trace.json")
    names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
    assert names.count("_HeadLoss") == 2
    table = output.partition("time went on rank 0, in steps 3-4:")[2].partition("The longest")[0]
    shares = {
        line.split("  ")[1]: line.split("%")[0].split()[-1] for line in table.split("\n") if line
    }
    assert "matmul" in shares and sum(map(float, shares.values())) == pytest.approx(100, abs=0.5)
    assert ("neuron-explorer view -d run/profile" in output) == (device == "neuron")


def test_profile_setting_and_kinds():
    assert compose(["profile=7"]).profiled_steps() == range(7, 8)
    for wrong in ("true", "0", "9-7", "1,2"):
        with pytest.raises(UserError, match="Try profile=10-12"):
            compose([f"profile={wrong}"])
    kinds = {
        "aten::addmm_": "matmul",
        "ncclDevKernel_AllGather_RING_LL": "communication",
        "aten::_scaled_dot_product_flash_attention_for_cpu_backward": "attention",
        "aten::_fused_adamw_": "optimizer",
        "triton_poi_fused_mul_silu_3": "compiled graphs",
        "aten::silu": "other",
    }
    assert {name: kind_of(name) for name in kinds} == kinds


def test_device_counters_join_the_metrics(tmp_path):
    reports = [
        monitor_report([80, 60], {"mem_ecc_corrected": 2}),
        monitor_report([90, 50], {"sram_ecc_uncorrected": 1}, {"numerical": 3}),
    ]
    tools = install_tools(tmp_path / "bin", listing(), reports)
    words = [*SMALL, "device=neuron", "compile=false", "train.steps=3", "run.dir=run"]
    output = myelin("train", *words, ranks=2, standin=True, env=tools).output
    rows = read_metrics(Path("run"))
    assert {row["utilization"] for row in rows} - {None} == {0.7}
    assert [rows[-1][k] for k in ("ecc_corrected", "ecc_uncorrected", "runtime_errors")] == [
        2,
        1,
        3,
    ]
    assert output.count("chip 1 had 1 uncorrected ECC errors. Run myelin doctor") == 1
