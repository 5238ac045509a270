"""A transformers model trains alike on any layout, its own TP plan included."""

import pytest
import torch

from myelin.common.errors import UserError
from myelin.models.build import build_model
from myelin.models.config import ModelConfig
from myelin.models.kernels.choice import Kernels
from myelin.parallel.layout import Layout, check_layout
from myelin.trainer.settings.compose import compose
from tests.support.published import publish
from tests.support.ranks import run_ranks
from tests.support.steps import Rig, Trial, assert_close

SETTINGS = ["data=synthetic", "data.seq_len=16", "train.global_batch=3", "optimizer=sgd"]


def observe(cases, device="cpu"):
    rig, observed = Rig(device), []
    for case in cases:
        print(case, flush=True)
        torch.compiler.reset()
        trial = Trial(rig, compose([*SETTINGS, "precision=fp32", "compile=false", *case.split()]))
        loss, _, gradients = trial.train(1)
        held_out = trial.step.evaluate(trial.share(2))[0].item()
        observed.append({"loss": loss, "held out": held_out} | gradients)
    return observed


def assert_match_one_process(ranks, cases, folder, subtests, **options):
    models = []
    for name, model, _ in cases:
        dropouts = {f"{part}_pdrop": 0.0 for part in ("resid", "embd", "attn")}
        publish(name, folder / name, **dropouts if name == "gpt2" else {})
        models.append(f"{model.format(folder / name)} model.implementation=transformers")
    spread = [f"{model} {case[2]}" for model, case in zip(models, cases, strict=True)]
    device = "neuron" if options else "cpu"
    actual = run_ranks(ranks, observe, spread, device, **options)[0]
    for case, *pair in zip(cases, actual, run_ranks(1, observe, models)[0], strict=True):
        with subtests.test(str(case)):
            assert_close(*pair, 1e-4)


WEIGHTS, SHAPE = "model.pretrained={}", "model.config={}"
ISOLATED = f"{WEIGHTS} data.isolate_documents=true"


def test_two_ranks(tmp_path, subtests):
    cases = [
        ("gemma2", ISOLATED, "parallel.tp=2"),
        ("phi3", f"{WEIGHTS} model.lora.rank=2", "parallel.tp=2"),
        ("deepseek_v3", WEIGHTS, "parallel.tp=2"),
        ("gpt2", SHAPE, "train.micro_batch=1 train.recompute=full"),
        ("gpt_oss", WEIGHTS, ""),
    ]
    assert_match_one_process(2, cases, tmp_path, subtests)


@pytest.mark.slow
def test_compiled_with_fsdp_and_tp(tmp_path, subtests):
    both = "parallel.tp=2 compile=true"
    cases = [
        ("qwen3", WEIGHTS, f"{both} parallel.reshard=true train.recompute=selective"),
        ("gemma2", ISOLATED, f"{both} parallel.traced=true"),
        ("mixtral", SHAPE, both),
        ("deepseek_v3", WEIGHTS, both),
        ("gpt_oss", WEIGHTS, "compile=true"),
        ("gpt2", ISOLATED, "parallel.replicate=2 compile=true"),
    ]
    assert_match_one_process(4, cases, tmp_path, subtests)


def count_graphs(case):
    from torch._dynamo.utils import counters

    observe([case])
    return counters["stats"]["unique_graphs"]


@pytest.mark.slow
def test_like_blocks_share_a_graph(tmp_path):
    publish("mixtral", "base", num_hidden_layers=4)
    case = f"model.pretrained={tmp_path}/base parallel.tp=2 compile=true train.recompute=full"
    assert run_ranks(2, count_graphs, case) == [2, 2]  # one trains, one evaluates


@pytest.mark.slow
def test_on_the_standin_neuron_device(tmp_path, subtests):
    cases = [("gemma2", WEIGHTS, "parallel.tp=2 compile=true"), ("gpt2", WEIGHTS, "")]
    assert_match_one_process(2, cases, tmp_path, subtests, standin=True)


@pytest.mark.parametrize(
    ("name", "layout", "message"),
    [
        ("gpt2", Layout(tp=2), "no TP plan"),
        ("gemma2", Layout(tp=4), "num_key_value_heads"),
        ("gemma2", Layout(pp=2), "parallel.pp"),
        ("gemma2", Layout(cp=2), "parallel.cp"),
        ("mixtral", Layout(shard=2, ep=2), "parallel.ep"),
    ],
)
def test_a_layout_that_the_model_cannot_take_is_refused(name, layout, message):
    publish(name, "base")
    with pytest.raises(UserError, match=message):
        check_layout(layout, build_model(ModelConfig("base"), 16, Kernels(), 0), 16)
