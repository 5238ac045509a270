"""What a GPU does differently, run on the CPU in fp32 and held to the plain step."""

from dataclasses import replace

import numpy as np
import pytest

from myelin.trainer import setup
from myelin.trainer.optim import elementwise
from tests.support.ranks import run_ranks
from tests.support.steps import MOE, Rig, assert_close, assert_same_run, observe

BIASED = "model.config.attention_bias=true model.config.mlp_bias=true"
CASES = [
    "train.micro_batch=2 model.config.tie_word_embeddings=true",
    f"train.micro_batch=3 model.config.tie_word_embeddings=false {BIASED}",
    "train.micro_batch=4 compile=true train.recompute=selective",
    f"train.micro_batch=4 train.recompute=full optimizer=muon {MOE}",
]


def act_like_a_gpu(resident=True):
    requested = setup.requested_execution

    def with_more(*given):
        return replace(requested(*given), resident=resident, triton=True)

    setup.requested_execution, elementwise._WORTH_A_LAUNCH = with_more, 600


def with_and_without(overrides, compile_backend="aot_eager"):
    usual = observe([overrides])[overrides]
    act_like_a_gpu()
    return observe([overrides], "cpu", compile_backend)[overrides], usual


def like_a_gpu(layouts):
    act_like_a_gpu()
    return observe(layouts)


@pytest.mark.parametrize("overrides", CASES)
def test_one_rank_gives_the_plain_run(overrides):
    assert_same_run(*run_ranks(1, with_and_without, overrides)[0])


def test_two_ranks_give_the_plain_run():
    (usual,) = run_ranks(1, observe, [""])[0].values()
    for run in run_ranks(2, like_a_gpu, ["parallel.tp=2", "compile=true"])[0].values():
        assert_same_run(run, usual)


@pytest.mark.slow
def test_inductor_keeps_the_sums_in_place():
    assert_same_run(*run_ranks(1, with_and_without, CASES[2], "inductor", timeout=600)[0])


def with_a_compiled_ending(optimizer, resident):
    """Replay's first two steps are live, so no graph is recorded."""
    rig, runs = Rig(), []
    rig.backend.options = ("replay=true",)
    words = [f"optimizer={optimizer}", "model.config.num_hidden_layers=1"]
    for more in (["replay=false"], ["replay=true", "compile=true"]):
        trial = rig.build(words + more)
        results = [trial.step(trial.share(step), 1e-2 * step).tolist() for step in (1, 2)]
        runs.append((results, trial.weights(), "_update" in vars(trial.step)))
        act_like_a_gpu(resident)
    return runs


@pytest.mark.parametrize(
    ("optimizer", "resident"), [("sgd", False), ("sgd", True), ("adamw", False), ("muon", False)]
)
def test_a_small_models_update_compiles_whole(optimizer, resident):
    (wanted, usual, _), (results, weights, is_whole) = run_ranks(
        1, with_a_compiled_ending, optimizer, resident
    )[0]
    assert is_whole != resident
    np.testing.assert_allclose(results, wanted, rtol=1e-5)
    assert_close(weights, usual)
