"""Resident weights bypass autograd, so they are held to it in fp32."""

from dataclasses import replace

import pytest

from myelin.trainer import setup
from tests.support.ranks import run_ranks
from tests.support.steps import MOE, assert_same_run, observe

BIASED = "model.config.attention_bias=true model.config.mlp_bias=true"
CASES = [
    "train.micro_batch=2 model.config.tie_word_embeddings=true",
    f"train.micro_batch=3 model.config.tie_word_embeddings=false {BIASED}",
    "train.micro_batch=4 compile=true train.recompute=selective optimizer=muon",
    f"train.micro_batch=4 train.recompute=full {MOE}",
]


def with_and_without(overrides, compile_backend):
    usual, requested = observe([overrides])[overrides], setup.requested_execution
    setup.requested_execution = lambda *given: replace(requested(*given), resident=True)
    return observe([overrides], "cpu", compile_backend)[overrides], usual


@pytest.mark.parametrize("overrides", CASES)
def test_resident_weights_give_autograds_run(overrides):
    assert_same_run(*run_ranks(1, with_and_without, overrides, "aot_eager")[0])


@pytest.mark.slow
def test_inductor_keeps_the_sums_in_place():
    assert_same_run(*run_ranks(1, with_and_without, CASES[2], "inductor", timeout=600)[0])
