"""A run is a function of its recipe and seed: every layout must match one plain process."""

from functools import cache

import pytest

from tests.support.ranks import run_ranks
from tests.support.steps import MOE, assert_same_run, observe

# SGD, because Adam's first step is the gradient's sign, which magnifies rounding near zero.
MODELS = {
    "untied": "optimizer=sgd",
    "tied": "optimizer=sgd model.config.tie_word_embeddings=true model.config.mlp_bias=true "
    "data.isolate_documents=true",
    "moe": f"optimizer=sgd {MOE}",
}
DENSE = ("untied", "tied")
CASES = {
    1: [
        (DENSE, "train.micro_batch=1"),
        (MODELS, "train.micro_batch=3 train.recompute=full"),
        (MODELS, "compile=true"),
    ],
    2: [
        (DENSE, "parallel.replicate=2"),
        (DENSE, "parallel.replicate=2 train.micro_batch=1 parallel.reshard=true"),
        (["tied"], "parallel.replicate=2 train.micro_batch=3 compile=true"),
        (MODELS, "parallel.tp=2"),
        (["tied"], "parallel.tp=2 train.micro_batch=2 compile=true"),
        (MODELS, "parallel.cp=2 train.micro_batch=3"),
        (MODELS, "parallel.pp=2 train.micro_batch=2"),
        (["tied"], "parallel.pp=2 train.micro_batch=2 compile=true"),
        (["moe"], "parallel.ep=2 train.micro_batch=1"),
    ],
    3: [
        (MODELS, "parallel.shard=3 train.micro_batch=1"),
        (DENSE, "train.micro_batch=2 parallel.reshard=true train.recompute=selective"),
        (["untied"], "parallel.shard=3 parallel.reshard=true compile=true"),
        (["tied"], "parallel.traced=true parallel.reshard=true compile=true"),
        (["tied"], "parallel.pp=3 train.micro_batch=2"),
    ],
    4: [
        (DENSE, "parallel.replicate=2 parallel.shard=2 train.micro_batch=1"),
        (["untied"], "parallel.replicate=2 train.micro_batch=1 parallel.reshard=true compile=true"),
        (DENSE, "parallel.tp=4"),
        (DENSE, "parallel.replicate=2 parallel.tp=2 train.micro_batch=3"),
        (DENSE, "parallel.tp=2 train.micro_batch=1 parallel.reshard=true train.recompute=full"),
        (DENSE, "parallel.tp=2 parallel.reshard=true train.recompute=selective compile=true"),
        (DENSE, "parallel.cp=2 train.micro_batch=2 parallel.reshard=true"),
        (DENSE, "parallel.cp=2 parallel.tp=2 train.micro_batch=3"),
        (DENSE, "parallel.pp=2 train.micro_batch=1 parallel.reshard=true"),
        (DENSE, "parallel.pp=2 parallel.tp=2 train.micro_batch=2"),
        (["tied"], "parallel.pp=2 parallel.stages_per_rank=2 train.micro_batch=1"),
        (["moe"], "parallel.ep=2 train.micro_batch=1 parallel.reshard=true"),
        (["moe"], "parallel.ep=2 parallel.tp=2 train.micro_batch=2 train.recompute=selective"),
        (["moe"], "parallel.replicate=2 parallel.ep=2 train.micro_batch=1"),
    ],
    8: [
        (DENSE, "parallel.replicate=2 parallel.shard=2 parallel.tp=2 train.micro_batch=1"),
        (DENSE, "parallel.pp=2 parallel.shard=2 parallel.tp=2 train.micro_batch=1"),
        (["untied"], "parallel.cp=4 parallel.tp=2 train.micro_batch=3"),  # repeats key heads
        (["moe"], "parallel.pp=2 parallel.cp=2 parallel.ep=2 train.micro_batch=2"),
    ],
}
# Compiling on every rank is what takes the time.
SLOW_CASES = [
    (DENSE, "parallel.replicate=2 parallel.shard=2"),
    (["untied"], "parallel.cp=2 parallel.tp=2"),
    (["moe"], "parallel.ep=2 parallel.tp=2 train.recompute=selective"),
    (DENSE, "parallel.traced=true parallel.tp=2 parallel.reshard=true train.recompute=full"),
    (["untied"], "parallel.traced=true parallel.replicate=2 train.micro_batch=1"),
    (["tied"], "parallel.traced=true parallel.pp=2 train.micro_batch=1"),
    (["moe"], "parallel.traced=true parallel.ep=2 parallel.reshard=true"),
]
NEURON_CASES = [
    (DENSE, "parallel.tp=2 train.micro_batch=2 parallel.reshard=true"),
    (["tied"], "parallel.tp=2 train.micro_batch=2 parallel.reshard=true compile=true"),
    (["untied"], "parallel.cp=2 parallel.tp=2"),
    (["tied"], "parallel.pp=2 train.micro_batch=2"),
    (["moe"], "parallel.ep=2"),
]


@cache
def reference(model):
    return run_ranks(1, observe, [MODELS[model]])[0][MODELS[model]]


def check(subtests, ranks, cases, *observe_arguments, **options):
    models = {f"{MODELS[name]} {layout}": name for names, layout in cases for name in names}
    observed = run_ranks(ranks, observe, list(models), *observe_arguments, **options)[0]
    for overrides, name in models.items():
        with subtests.test(overrides):
            assert_same_run(observed[overrides], reference(name))


@pytest.mark.parametrize("ranks", CASES)
def test_layouts_match_one_process(ranks, subtests):
    check(subtests, ranks, CASES[ranks])


def test_standin_neuron_matches_cpu(subtests):
    check(subtests, 4, NEURON_CASES, "neuron", standin=True)


@pytest.mark.slow
def test_compiled_combinations_match_one_process(subtests):
    check(subtests, 4, [(names, f"{layout} compile=true") for names, layout in SLOW_CASES])


@pytest.mark.slow
def test_inductor_matches_eager(subtests):
    cases = [(["tied"], "parallel.tp=2 parallel.reshard=true compile=true")]
    check(subtests, 4, cases, "cpu", "inductor")
