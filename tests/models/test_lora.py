"""Adapters against PEFT's, and on every layout against one process."""

from functools import cache

import numpy as np
import pytest
import torch

from myelin.common.errors import UserError
from myelin.models.build import assemble, build_model
from myelin.models.config import LoraConfig
from myelin.models.formats.adapters import merge, write_peft
from myelin.models.formats.stored import Stored
from myelin.models.kernels.choice import Kernels
from myelin.models.lora import LoraLinear, is_adapter
from myelin.trainer.settings.compose import compose
from tests.support.ranks import run_ranks
from tests.support.steps import SMALL, Rig, assert_close, assert_same_run, observe

# A rank of 3 is divisible by no number of ranks here. B starts at zero, so the second of the two
# observed steps is the first in which A has a gradient.
LORA = "model.lora.rank=3 model.lora.alpha=5 optimizer=sgd data.isolate_documents=true"
MODELS = {
    "untied": LORA,
    "tied": f"{LORA} model.config.tie_word_embeddings=true model.config.attention_bias=true "
    "model.lora.targets=[v_proj,o_proj,down_proj]",
}
LAYOUTS = {
    2: ["parallel.tp=2", "parallel.shard=2 train.micro_batch=2", "parallel.replicate=2"],
    4: [
        "parallel.shard=4 parallel.reshard=true train.recompute=selective",
        "parallel.tp=2 parallel.reshard=true train.micro_batch=2 train.recompute=full",
        "parallel.pp=4 train.micro_batch=1",  # the last stage has nothing to train
    ],
}


@cache
def reference():
    return run_ranks(1, observe, list(MODELS.values()))[0]


def check_layouts(subtests, ranks, layouts, *args, **options):
    cases = {f"{model} {layout}": model for model in MODELS.values() for layout in layouts}
    observed = run_ranks(ranks, observe, list(cases), *args, **options)[0]
    for overrides, model in cases.items():
        with subtests.test(overrides):
            assert_same_run(observed[overrides], reference()[model])


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_layouts_match_one_process(ranks, subtests):
    check_layouts(subtests, ranks, LAYOUTS[ranks])


@pytest.mark.slow
def test_the_other_layouts_match_one_process(subtests):
    layouts = [
        "parallel.pp=2 train.micro_batch=2",
        "parallel.cp=2",
        "parallel.traced=true compile=true",
    ]
    check_layouts(subtests, 2, layouts)


@pytest.mark.slow
def test_compiled_on_the_standin_neuron_device_matches_one_process(subtests):
    layout = "parallel.tp=2 parallel.reshard=true compile=true"
    check_layouts(subtests, 4, [layout], "neuron", standin=True)


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_only_adapters_change(model):
    run = reference()[model]
    for name, weight in run["initial"].items():
        assert np.array_equal(run["final"][name], weight) != is_adapter(name), name
        if name.endswith("lora_B"):
            assert not weight.any()


def build(*overrides):
    return build_model(compose([*SMALL, *overrides]).model, 16, Kernels(), 67)


def adapted_layers(model):
    return [name for name, part in model.named_modules() if isinstance(part, LoraLinear)]


def stored(tensors):
    return {name: Stored(tuple(t.shape), t.__getitem__) for name, t in tensors.items()}


def test_targets_choose_layers():
    model = build("model.lora.rank=2", "model.lora.targets=[q_proj,1.mlp.up_proj]")
    assert adapted_layers(model) == [
        "model.layers.0.self_attn.q_proj",
        "model.layers.1.self_attn.q_proj",
        "model.layers.1.mlp.up_proj",
        "model.layers.2.self_attn.q_proj",
    ]
    assert len(adapted_layers(build("model.lora.rank=2"))) == 3 * 7


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.lora.rank=2 model.lora.targets=[q_proj,v_prj]", "'v_prj'. Did you mean v_proj"),
        ("model.lora.rank=2 model.lora.targets=[lm_head]", "no block has a linear layer"),
        ("model.lora.alpha=16", "model.lora.rank is 0"),
    ],
)
def test_mistakes_are_named(overrides, message):
    with pytest.raises(UserError, match=message):
        build(*overrides.split())


def beside_peft(overrides, folder):
    """Our gradients and merged weights, then PEFT's for the adapter folder that we wrote."""
    from peft import PeftModel
    from transformers import AutoConfig, AutoModelForCausalLM

    trial = Rig().build([*overrides.split(), "data.isolate_documents=false"])
    trial.train(1, lr=1.0)
    weights = {name: torch.from_numpy(array) for name, array in trial.weights().items()}
    base = {name: weight for name, weight in weights.items() if not is_adapter(name)}
    adapters = {name: weight for name, weight in weights.items() if is_adapter(name)}
    model, lora = assemble(trial.setup.model.blueprint), trial.config.model.lora
    write_peft(stored(adapters), model, lora, "base", folder)
    merged = {name: w.whole() for name, w in merge(stored(weights), model, lora).items()}
    ours = trial.train(2)[2], merged

    theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**trial.config.model.config))
    theirs.load_state_dict(base, strict=False)
    theirs = PeftModel.from_pretrained(theirs, folder, is_trainable=True)
    batch = trial.samples.read(range(7, 14)).arrays
    inputs, targets = (torch.from_numpy(batch[key]).long() for key in ("inputs", "targets"))
    torch.nn.functional.cross_entropy(theirs(inputs).logits.mT, targets, reduction="sum").backward()
    gradients = {
        name.removeprefix("base_model.model.").removesuffix(".default.weight"): weight.grad
        for name, weight in theirs.named_parameters()
        if weight.requires_grad
    }
    merged = dict(theirs.merge_and_unload().named_parameters())
    return [
        [{name: np.array(tensor.tolist()) for name, tensor in part.items()} for part in side]
        for side in (ours, (gradients, merged))
    ]


def beside_peft_for_each(models, folder):
    return [beside_peft(overrides, folder) for overrides in models]


def test_gradients_and_merged_weights_match_peft(tmp_path):
    models = [*MODELS.values(), "model.lora.rank=4 model.lora.targets=[1.mlp.up_proj,k_proj]"]
    for ours, theirs in run_ranks(1, beside_peft_for_each, models, tmp_path)[0]:
        assert_close(ours[0], theirs[0])
        assert_close(ours[1], theirs[1], 1e-6)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_region_of_the_update_is_that_region_of_the_whole(transposed):
    from transformers.pytorch_utils import Conv1D

    model = torch.nn.Sequential(Conv1D(40, 32) if transposed else torch.nn.Linear(32, 40))
    a, b = torch.arange(64.0).view(2, 32), torch.arange(80.0).view(40, 2)
    whole = 1 + (2 * (b @ a).T if transposed else 2 * b @ a)
    weights = stored({"0.weight": torch.ones_like(whole), "0.lora_A": a, "0.lora_B": b})
    merged = merge(weights, model, LoraConfig(rank=2))["0.weight"]
    assert torch.equal(merged.whole(), whole)
    assert torch.equal(merged.read((slice(3, 9), slice(10, 30))), whole[3:9, 10:30])
