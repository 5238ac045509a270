import json
from pathlib import Path

import pytest

from myelin.models import decoding
from myelin.trainer.saved import comparison
from myelin.trainer.saved.loaded import Saved
from tests.support.published import command, publish
from tests.support.ranks import myelin


def verify(capsys, *words):
    capsys.readouterr()
    code = command("verify", "base", "--json", *words)
    return code, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", ["mistral", "gpt2"])
def test_a_faithful_model_passes(name, capsys):
    publish(name, "base")
    code, result = verify(capsys)
    assert (code, result["greedy_match"], result["diverges_at"]) == (0, 1.0, None)


@pytest.mark.parametrize(
    ("weight", "place"),
    [("model.layers.1.mlp.up_proj.weight", "layer 1"), ("model.norm.weight", "the output head")],
)
def test_the_first_layer_that_diverges_is_named(weight, place, monkeypatch, capsys):
    def faulty(*arguments, load=Saved.load, **options):
        model = load(*arguments, **options)
        model.get_parameter(weight).mul_(1.01)
        return model

    publish("llama3", "base", num_hidden_layers=3)
    monkeypatch.setattr(Saved, "load", faulty)
    assert command("verify", "base") == 1
    assert f"diverge from transformers is {place}." in capsys.readouterr().out


def test_a_fault_in_the_cache_alone_fails(monkeypatch, capsys):
    publish("llama3", "base")
    monkeypatch.setattr(decoding, "rotate", lambda x, *_: x)
    code, result = verify(capsys)
    assert (code, result["diverges_at"]) == (1, "greedy decoding")


@pytest.mark.parametrize("name", ["qwen3", "gemma2", "gpt2"])
def test_a_model_too_large_for_memory_is_compared_in_part(name, monkeypatch, capsys):
    publish(name, "base", num_hidden_layers=3)
    memory = comparison.psutil.virtual_memory()._replace(available=0)
    monkeypatch.setattr(comparison.psutil, "virtual_memory", lambda: memory)
    code, result = verify(capsys, "--tokens=4")
    assert (code, result["layers"], result["model_layers"]) == (0, 1, 3)


@pytest.mark.parametrize(
    ("changes", "lacks"), [({}, []), ({"hidden_act": "gelu"}, ["hidden_act=gelu"])]
)
def test_a_dry_run_needs_only_the_config(changes, lacks, capsys):
    publish("llama3", "base", **changes)
    for file in Path("base").glob("model*"):
        file.unlink()
    code, result = verify(capsys, "--dry-run")
    assert (code, result["lacks"]) == (0, lacks)
    assert result["implementation"] == ("transformers" if lacks else "native")


@pytest.mark.slow
def test_on_the_standin_neuron_device():
    publish("qwen3", "base")
    finished = myelin("verify", "base", "--device=neuron", "--tokens=8", standin=True)
    assert "Matches transformers" in finished.output
