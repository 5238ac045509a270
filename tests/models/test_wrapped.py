"""A user's own module, and what the general path adds to a transformers model."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from myelin.common.errors import UserError
from myelin.models.build import build_model
from myelin.models.config import ModelConfig
from myelin.models.kernels.choice import Kernels
from myelin.trainer.saved.weights import open_weights
from tests.support.published import SIZES, load, logits_of, publish, tokens
from tests.support.ranks import ROOT, myelin

OWN = "my_model.py:Mixer"
UNSUITABLE = """
from torch import nn

class Normed(nn.Sequential):
    def __init__(self, width, depth):
        super().__init__(nn.BatchNorm1d(width))

class Paired(nn.Embedding):
    def __init__(self, vocab_size, width, depth):
        super().__init__(vocab_size, vocab_size)

    def forward(self, ids):
        return super().forward(ids), None
"""


def write_the_documented_example():
    page = (ROOT / "docs/models.md").read_text()
    for name, content in re.findall(r"`([\w/]+\.\w+)`:\n\n```\w+\n(.*?)```", page, re.S):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
    Path("text.txt").write_text("one two three. " * 300)


def train_own(run, *overrides, **options):
    settings = ["--config-dir=.", "recipe=mixer", "data.path=text.txt", "device=cpu"]
    settings += ["train.steps=30", "data.seq_len=32", "log.every=1", f"run.dir={run}"]
    myelin("train", *settings, *overrides, **options)
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


def test_the_documented_module_trains_on_any_layout_generates_and_exports():
    write_the_documented_example()
    losses = train_own("run")
    assert losses[-1] < 0.3
    assert train_own("two", "train.stop_at=3", ranks=2) == pytest.approx(losses[:3], rel=1e-4)

    words = ["generate", "run", "--prompt=one two th", "--max-tokens=8"]
    assert "If you trust that code" in myelin(*words, check=False).output
    assert myelin(*words, "--implementation", OWN).output == "one two three. one\n"
    myelin("export", "run", "out", "--implementation", OWN)
    assert "blocks.0.mix.weight" in load_file("out/model.safetensors")
    assert train_own("again", "model.pretrained=out", "train.stop_at=1")[0] < 0.3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.config.widht=3", "unexpected keyword argument 'widht'"),
        ("model.implementation=none.py:Mixer", "there is no file"),
        ("model.implementation=my_model.py:Mix", "no nn.Module class 'Mix'"),
        ("model.implementation=json.py:Mixer", "already in use"),
        ("model.implementation=unsuitable.py:Normed", "running statistics in 0"),
        ("model.implementation=unsuitable.py:Paired", "must return the logits alone"),
        ("data.isolate_documents=true", "cannot keep packed documents"),
    ],
)
def test_a_mistake_about_a_module_is_explained(override, message):
    write_the_documented_example()
    Path("json.py").touch()
    Path("unsuitable.py").write_text(UNSUITABLE)
    with pytest.raises(AssertionError, match=message):
        train_own("run", override)


def build(seq_len=16):
    return build_model(ModelConfig("base"), seq_len, Kernels(), 0)


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "gpt_oss", "deepseek_v3"])
def test_initial_weights_are_drawn_as_transformers_draws_them(name):
    theirs = publish(name, "base", hidden_size=128)
    expected = type(theirs)(theirs.config).state_dict()
    first, again, other = (
        {n.removeprefix("net."): w.whole() for n, w in open_weights(None, build(), seed).items()}
        for seed in (0, 0, 1)
    )
    for key, tensor in first.items():
        assert torch.equal(tensor, again[key])
        if expected[key].std() == 0:
            assert torch.equal(tensor, expected[key]), key
        elif tensor.numel() > 1000:
            assert 0.85 < tensor.std() / expected[key].std() < 1.15, key
            assert sum(torch.equal(tensor, t) for t in [*first.values(), other[key]]) == 1


def test_a_weight_that_only_a_constructor_sets_gets_its_value():
    from transformers import AutoConfig, AutoModelForCausalLM

    theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model("apertus", **SIZES))
    theirs.config.save_pretrained("base")
    name = "model.layers.1.mlp.act_fn.alpha_p"
    drawn = open_weights(None, build())[f"net.{name}"].whole()
    assert drawn.item() == pytest.approx(theirs.get_parameter(name).item(), rel=1e-2) != 0


def test_a_config_that_holds_infinity_is_read():
    from transformers import FalconH1Config

    FalconH1Config(num_hidden_layers=1).save_pretrained("base")
    assert "__float__" in Path("base/config.json").read_text()
    assert build().text_config.time_step_limit[1] == float("inf")


def test_the_language_model_is_taken_out_of_one_that_also_sees():
    from transformers import Llama4Config, Llama4ForConditionalGeneration

    text = SIZES | {"head_dim": 8, "intermediate_size_mlp": 16, "num_local_experts": 2}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 8)
    theirs = Llama4ForConditionalGeneration(Llama4Config(text_config=text, vision_config=vision))
    theirs.eval().save_pretrained("base")
    torch.testing.assert_close(logits_of(load("base"), tokens()), theirs(tokens()).logits)


def test_a_balancing_loss_that_the_config_asks_for_joins_the_gradient():
    theirs = publish("mixtral", "base", output_router_logits=True, router_aux_loss_coef=5.0)
    ours, ids = load("base").train().requires_grad_(), tokens()
    targets = torch.cat([ids[:, 1:], torch.full((2, 1), -100)], 1)
    theirs(ids, labels=ids).loss.backward()
    (ours(ids, targets) / ids[:, 1:].numel()).backward()
    for weight, wanted in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, wanted.grad, atol=1e-5, rtol=1e-4)
    with pytest.raises(UserError, match="compile=false"):
        ours.compiled_parts()


def test_a_recurrent_model_is_not_given_packed_documents():
    Path("base").mkdir()
    Path("base/config.json").write_text(
        '{"model_type": "lfm2", "layer_types": ["conv"], "num_hidden_layers": 1}'
    )
    with pytest.raises(UserError, match="cannot keep packed documents"):
        build()(tokens(), tokens(), torch.zeros_like(tokens()))


def test_a_sequence_longer_than_the_table_of_positions_is_refused():
    publish("gpt2", "base")
    with pytest.raises(UserError, match="Use 64 or less"):
        build(65)
