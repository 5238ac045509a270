"""Traces against real runs, and the quick estimates against traces."""

from itertools import accumulate

import pytest
import torch

from myelin.trainer.backends import target
from myelin.trainer.fake_group import join_fake_group
from myelin.trainer.plan.planner import make_plan, open_offline
from myelin.trainer.plan.speed import traffic
from myelin.trainer.plan.trace import trace_ranks
from myelin.trainer.settings.compose import compose
from myelin.trainer.setup import choose
from myelin.trainer.world import World
from tests.support.ranks import run_ranks
from tests.support.steps import SMALL, Rig

WIDER = [
    *("model.config.hidden_size=128", "model.config.intermediate_size=384"),
    *("model.config.vocab_size=2048", "data.seq_len=128", "train.global_batch=12"),
    "train.micro_batch=2",
]
LONG_WINDOW = "data.seq_len=1024 model.config.model_type=mistral model.config.sliding_window=1000"
EAGER = ["data=synthetic", "compile=false", "model.config.num_hidden_layers=8"]


def measured_peak(overrides, layout, rank):
    """What torch's allocator handed out, in a step on real tensors.

    The group is fake: gloo frees some tensors on threads that the profiler does not see.
    """
    rig = Rig()
    torch.set_float32_matmul_precision("highest")  # oneDNN takes scratch space, which is no tensor
    rig.world = World(rank, layout.ranks, rank, layout.ranks)
    join_fake_group(layout, rank)
    with torch.profiler.profile(profile_memory=True) as profiler:
        trial = rig.build(overrides)
        trial.step(trial.share(1), 1e-3)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def planned_and_measured(overrides, ranks):
    cluster = ["device=cpu", f"cluster.ranks_per_node={ranks}"]
    plan = make_plan(compose([*SMALL, *cluster, *overrides]))
    return plan.trace.peak, measured_peak(overrides, plan.setup.layout, plan.trace.rank)


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, "train.recompute=none"),
        (1, "train.recompute=full optimizer=muon"),
        (1, f"{LONG_WINDOW} train.global_batch=1 train.recompute=full"),
        pytest.param(1, "precision=bf16 train.recompute=selective", marks=pytest.mark.slow),
        (2, "train.recompute=selective parallel.reshard=true"),
        pytest.param(2, "parallel.tp=2", marks=pytest.mark.slow),
        pytest.param(2, "parallel.pp=2", marks=pytest.mark.slow),
    ],
)
def test_the_traced_peak_is_that_of_a_real_step(ranks, overrides):
    ((planned, measured),) = run_ranks(1, planned_and_measured, [*WIDER, *overrides.split()], ranks)
    assert planned == pytest.approx(measured, rel=0.01)


def quick_and_traced(overrides, masked=False):
    if masked:
        target._like_trainium = target.reference_attention
    config = compose(overrides)
    cluster = target.find_target(config)
    model = open_offline(config, cluster)
    setup = choose(config, cluster.backend, cluster.world, model)
    layout = setup.layout
    ranks = sorted({0, setup.memory.pipeline_rank * layout.ranks // layout.pp})
    traces = trace_ranks(setup, cluster, ranks)
    sent = {}
    for row in traces[0].traffic:
        sent[row.axis] = sent.get(row.axis, 0) + row.bytes
    quick = traffic(setup)
    return setup.memory, traces[-1].peak, {axis: row[0] for axis, row in quick.items()}, sent


ON_A_CPU = "device=cpu train.global_batch=2"
QUICK = [
    "recipe=llama8b parallel.tp=4 train.recompute=selective parallel.reshard=true",
    "recipe=llama8b parallel.tp=4 parallel.replicate=2 cluster.nodes=2 parallel.reshard=false",
    "recipe=llama8b_long parallel.tp=4 train.recompute=full parallel.reshard=true",
    f"recipe=smollm135m {ON_A_CPU} data.seq_len=2048 data.isolate_documents=true",
]
SLOW = [
    "recipe=llama8b parallel.tp=4 parallel.pp=2 cluster.nodes=2 parallel.reshard=true",
    "recipe=llama8b compile=true parallel.traced=true parallel.tp=4 parallel.reshard=true",
    "recipe=llama8b compile=true device=cuda parallel.reshard=true train.recompute=selective",
    "recipe=qwen3_moe parallel.tp=4 parallel.ep=4 parallel.reshard=true train.recompute=selective",
    "recipe=llama8b device=cuda cluster.ranks_per_node=1 compile=true precision=fp8",
    "recipe=llama8b device=cuda cluster.ranks_per_node=1 optimizer.compact=true",
    "recipe=llama8b device=cuda data.isolate_documents=true",
    "recipe=llama1b optimizer=muon model.config.num_hidden_layers=16",
    f"recipe=llama1b {ON_A_CPU} data.seq_len=2048 model.lora.rank=8",
    f"recipe=smollm135m {ON_A_CPU} data.seq_len=512 model.config.vocab_size=512",
]


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(c, marks=pytest.mark.slow) for c in SLOW)])
def test_the_quick_estimates_agree_with_a_trace(case):
    ((memory, peak, quick, sent),) = run_ranks(1, quick_and_traced, [*EAGER, *case.split()])
    # Choosing leaves a fifth of the memory free, and a plan fails with under a tenth.
    assert 0.9 * peak < memory.total < 1.2 * peak
    if "muon" not in case:  # its own exchanges are left out
        large = {axis: size for axis, size in sent.items() if size > 2**20}
        assert quick == pytest.approx(large, rel=0.1)


@pytest.mark.parametrize("recompute", ["selective", pytest.param("full", marks=pytest.mark.slow)])
def test_the_masked_fallback_is_estimated_within_a_tenth(recompute):
    overrides = [*EAGER, "recipe=llama8b", "parallel.tp=4", "data.isolate_documents=true"]
    overrides += [f"train.recompute={recompute}", "parallel.reshard=true", "train.global_batch=32"]
    ((memory, peak, _, _),) = run_ranks(1, quick_and_traced, overrides, True)
    assert memory.scores > memory.total
    assert memory.total + memory.scores == pytest.approx(peak, rel=0.1)


def traced_activations(compiled):
    overrides = ["recipe=llama8b", "parallel.tp=4", "train.recompute=selective"]
    plan = make_plan(compose([*EAGER, *overrides, "train.global_batch=64", f"compile={compiled}"]))
    return plan.trace.memory["activations"]


@pytest.mark.slow
def test_compiled_blocks_let_go_of_what_they_saved():
    """A tensor that dynamo keeps outside `save_for_backward` outlives its backward pass."""
    (eager,), (compiled,) = (run_ranks(1, traced_activations, flag) for flag in (False, True))
    assert compiled < 1.02 * eager


def fsdp_traffic():
    overrides = ["recipe=mlp", "cluster.ranks_per_node=4", "parallel.reshard=false"]
    overrides += ["train.global_batch=40", "train.micro_batch=1", "parallel.traced=true"]
    plan = make_plan(compose([*overrides, "compile=true"]))
    return {(row.kind, row.link): (row.calls, row.bytes) for row in plan.trace.traffic}


def test_traffic_is_scaled_to_every_micro_batch():
    (rows,) = run_ranks(1, fsdp_traffic)
    from_others = 2 * (1024 * 1024 + 1024) * 4 * 3 // 4
    assert rows["reduce-scatter", "within a chip"] == (10 * 4, 10 * from_others)
