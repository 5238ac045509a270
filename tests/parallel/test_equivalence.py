"""A run is a function of its recipe and seed: every layout must match one plain process."""

from functools import cache

import pytest

from tests.support.ranks import run_ranks
from tests.support.steps import assert_same_run, observe

# SGD, because Adam's first step is the gradient's sign, which magnifies rounding near zero.
MODELS = {
    "untied": "optimizer=sgd",
    "tied": "optimizer=sgd model.config.tie_word_embeddings=true model.config.mlp_bias=true "
    "data.isolate_documents=true",
}
LAYOUTS = {
    1: ["train.micro_batch=1", "train.micro_batch=3 train.recompute=full", "compile=true"],
    2: [
        "parallel.replicate=2",
        "parallel.replicate=2 train.micro_batch=1 parallel.reshard=true",
        "parallel.replicate=2 train.micro_batch=3 compile=true",
        "parallel.tp=2",
        "parallel.tp=2 train.micro_batch=2 compile=true",
    ],
    3: [
        "parallel.shard=3 train.micro_batch=1",
        "parallel.shard=3 train.micro_batch=2 parallel.reshard=true train.recompute=selective",
        "parallel.shard=3 parallel.reshard=true compile=true",
    ],
    4: [
        "parallel.replicate=2 parallel.shard=2 train.micro_batch=1",
        "parallel.replicate=2 train.micro_batch=1 parallel.reshard=true compile=true",
        "parallel.tp=4",
        "parallel.replicate=2 parallel.tp=2 train.micro_batch=3",
        "parallel.tp=2 train.micro_batch=1 parallel.reshard=true train.recompute=full",
        "parallel.tp=2 parallel.reshard=true train.recompute=selective compile=true",
    ],
    8: ["parallel.replicate=2 parallel.shard=2 parallel.tp=2 train.micro_batch=1"],
}


@cache
def reference(model):
    return run_ranks(1, observe, [MODELS[model]])[0][MODELS[model]]


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_layouts_match_one_process(ranks, subtests):
    cases = {f"{MODELS[m]} {layout}": m for m in MODELS for layout in LAYOUTS[ranks]}
    observed = run_ranks(ranks, observe, list(cases))[0]
    for overrides, model in cases.items():
        with subtests.test(overrides):
            assert_same_run(observed[overrides], reference(model))


def test_standin_neuron_matches_cpu(subtests):
    layout = "parallel.tp=2 train.micro_batch=2 parallel.reshard=true"
    cases = {f"{MODELS[m]} {layout} compile={c}": m for m in MODELS for c in ("false", "true")}
    observed = run_ranks(4, observe, list(cases), "neuron", standin=True)[0]
    for overrides, model in cases.items():
        with subtests.test(overrides):
            assert_same_run(observed[overrides], reference(model))


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_inductor_matches_eager(model):
    overrides = f"{MODELS[model]} parallel.tp=2 parallel.reshard=true compile=true"
    observed = run_ranks(4, observe, [overrides], "cpu", "inductor")[0]
    assert_same_run(observed[overrides], reference(model))
