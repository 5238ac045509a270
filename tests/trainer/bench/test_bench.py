import json
import time

import pytest

from myelin.trainer.bench.timing import Timer
from myelin.trainer.world import World
from tests.support.ranks import launch, myelin
from tests.support.steps import SMALL

QUICK = ["--windows", 2, "--seconds", 0.001, "device=cpu"]
SHAPE = [word for word in SMALL if not word.startswith("train.steps")]


def report_of(finished):
    report, _ = json.JSONDecoder().raw_decode(finished.output[finished.output.index("{\n") :])
    return report


def test_a_window_waits_for_the_device_and_leaves_out_compiling(monkeypatch):
    clock, queued = [0.0], [30.0]  # the first step compiles
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def run(steps):
        queued.append(0.01 * steps + queued.pop() if queued else 0.01 * steps)

    def synchronize():
        if len(calls) % 2:
            clock[0] += queued.pop()
        calls.append(None)

    calls = []
    timing = Timer(3, 1.0, synchronize, World()).measure(run)
    assert timing.first_step_s == pytest.approx(30.01)
    assert timing.windows_s == pytest.approx([1.0] * 3, abs=0.011)
    assert timing.rate(50) == pytest.approx({"median": 5000, "min": 5000, "max": 5000})


def counting_steps(words):
    from myelin.scripts.cli import main
    from myelin.trainer.step import TrainStep

    call = TrainStep.__call__

    def counted(self, share, lr):
        print("took a step", flush=True)
        return call(self, share, lr)

    TrainStep.__call__ = counted
    main([str(word) for word in words])


def test_a_recipe_runs_the_trainer_and_leaves_nothing(tmp_path):
    words = ["bench", "tiny", *SHAPE, "train.global_batch=3", "data.seq_len=16", *QUICK, "--json"]
    finished = launch(1, counting_steps, [*words, f"run.dir={tmp_path}"])
    assert finished.code == 0, finished.output
    report = report_of(finished)
    (result,) = report["results"]
    rates, steps = result["rates"], result["steps_per_window"]
    assert finished.output.count("took a step") >= 6 + 2 * steps
    assert rates["steps_per_s"]["min"] == pytest.approx(steps / max(result["windows_s"]))
    assert rates["tokens_per_s"]["median"] == pytest.approx(48 * rates["steps_per_s"]["median"])
    assert result["memory_gib"] > 0.1
    assert "torch" in report["versions"]
    assert list(tmp_path.iterdir()) == []


def test_ranks_of_a_launcher_print_one_table(tmp_path):
    words = ["mlp", "matmul", "model.config.hidden_size=8", f"run.dir={tmp_path}"]
    output = myelin("bench", *words, *QUICK, ranks=2).output
    assert output.count("train-steps/s") == output.count("TFLOP/s") == 1
    assert "FSDP 2" in output


@pytest.mark.slow
def test_a_lone_process_starts_ranks_for_the_default_workloads(tmp_path):
    words = ["cluster.ranks_per_node=2", f"run.dir={tmp_path}", "--json"]
    results = report_of(myelin("bench", *words, *QUICK))["results"]
    by_name = {result["workload"]: result for result in results}
    assert list(by_name)[:4] == ["mlp", "memory read", "memory write", "matmul"]
    assert len(results) == 12
    assert {result["ranks"] for result in results} == {2}
    rates = by_name["all-reduce, 1 MiB"]["rates"]  # each of two ranks sends the whole size
    assert rates["bus_gb_per_s"]["max"] == pytest.approx(rates["calls_per_s"]["max"] * 2**20 / 1e9)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["matmull"], "Did you mean matmul?"),
        (["tiny", "train.steps=5"], "Leave out train.steps"),
        (["tiny", "checkpoint.every=1"], "Leave out checkpoint.every"),
        (["collectives", "device=cpu"], "2 ranks or more"),
        (["--seconds", "nan"], "more than 0"),
    ],
)
def test_a_mistake_is_named(words, message):
    finished = myelin("bench", *words, check=False)
    assert finished.code == 2
    assert message in finished.output
