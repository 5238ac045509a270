"""`model.pretrained` puts the right values in every rank's shards, or says what is wrong."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from myelin.common.errors import UserError
from myelin.models.formats import hub, stored
from myelin.models.formats.pretrained import to_disk
from myelin.trainer.saved.loaded import Saved
from myelin.trainer.settings.compose import compose
from tests.support.published import load, logits_of, publish, tokens, train
from tests.support.ranks import run_ranks
from tests.support.steps import Rig, Trial


def files_of(folder):
    return {n: t for file in Path(folder).glob("*.safetensors") for n, t in load_file(file).items()}


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in files_of(folder).items()}
    for file in Path(folder).glob("model*"):
        file.unlink()
    change(tensors)
    save_file(tensors, Path(folder, "model.safetensors"))


def start(cases):
    """For each: the whole weights, and the share of the files that this rank read."""
    rig, results, read, make = Rig(), [], [], stored.Stored

    def counting(shape, function):
        return make(shape, lambda region: read.append(part := function(region)) or part)

    stored.Stored = counting
    for case in cases:
        read.clear()
        settings = ["data=synthetic", "data.seq_len=16", "train.global_batch=8", *case.split()]
        trial = Trial(rig, compose(settings))
        weights = trial.weights()
        results.append(
            (weights, sum(p.numel() for p in read) / sum(w.size for w in weights.values()))
        )
    return results


def test_each_rank_reads_only_its_shards(tmp_path):
    cases = [
        ("qwen2", "parallel.tp=2", 0.3),
        ("smollm2", "parallel.pp=2", 0.4),  # both end stages hold the embedding
        ("qwen3_moe", "parallel.ep=2 parallel.tp=2", 0.3),
        ("qwen3_moe", "parallel.traced=true compile=true", 0.3),
    ]
    for name, _, _ in cases:
        publish(name, tmp_path / name)
    overrides = [f"model.pretrained={tmp_path / name} {layout}" for name, layout, _ in cases]
    for (name, _, most), (weights, share) in zip(
        cases, run_ranks(4, start, overrides)[0], strict=True
    ):
        tensors = to_disk(load(name), {n: torch.from_numpy(w) for n, w in weights.items()})
        torch.testing.assert_close(tensors, files_of(name), rtol=0, atol=0)
        assert 0.1 < share < most, name


def test_a_run_starts_from_another_from_any_directory(tmp_path, monkeypatch):
    publish("llama3", "base")
    train("first", "model.pretrained=base", "model.lora.rank=2")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    train("second", f"model.pretrained={tmp_path}/first", "optimizer.lr=0", steps=1)
    base, first, second = (
        logits_of(load(name), tokens()) for name in ("../base", "../first", "second")
    )
    assert torch.equal(first, second) and not torch.allclose(first, base, atol=0.1)


def test_adapters_are_not_put_on_weights_that_have_changed():
    publish("llama3", "base")
    settings = ["model.pretrained=base", "model.lora.rank=2"]
    train("run", *settings, "train.stop_at=1")
    rewrite("base", lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].mul_(1.001))
    with pytest.raises(UserError, match="have changed since"):
        load("run")
    Path("run/model.json").unlink()  # as when only the checkpoint has come back from a mirror
    assert "have changed since" in train("run", *settings, check=False).output


def test_a_run_is_not_read_as_another_implementation():
    publish("llama3", "base")
    train("run", "model.pretrained=base", steps=1)
    with pytest.raises(UserError, match="export the run"):
        Saved("run", "transformers")


def test_a_newer_record_is_refused():
    train("run", steps=1)
    record = json.loads(Path("run/model.json").read_text())
    Path("run/model.json").write_text(json.dumps(record | {"format": 2}))
    with pytest.raises(UserError, match="newer Myelin"):
        load("run")


NORM, HEAD, TABLE = "model.norm.weight", "lm_head.weight", "model.embed_tokens.weight"


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.update({HEAD: t[TABLE].clone()}),
        lambda t: t.update({HEAD: t.pop(TABLE)}),
        lambda t: t.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}),
    ],
)
def test_files_of_older_tools_load(change):
    expected = publish("smollm2", "base")(tokens()).logits
    rewrite("base", change)
    assert np.allclose(logits_of(load("base"), tokens()), expected.detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(NORM), f"{NORM} is missing"),
        (lambda t: t.update({"model.norm.bias": torch.ones(32)}), "bias has no place"),
        (lambda t: t.update({NORM: torch.ones(33)}), r"is \[33\], not \[32\]"),
        (lambda t: t.update({HEAD: t[TABLE] + 1}), "but they differ"),
        (lambda t: t.update({NORM: t[NORM].to(torch.float8_e4m3fn)}), "quantized"),
        (lambda t: t.update({NORM: t[NORM].to(torch.int8)}), "quantized"),
    ],
)
def test_weights_that_do_not_fit_are_refused(change, message):
    publish("smollm2", "base")
    rewrite("base", change)
    with pytest.raises(UserError, match=message):
        load("base")


def test_files_that_are_not_whole_are_refused():
    publish("llama3", "base")
    last = max(Path("base").glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:-1])
    with pytest.raises(UserError, match="not a whole safetensors file"):
        load("base")
    last.unlink()
    with pytest.raises(UserError, match=f"lacks {last.name}"):
        load("base")
    Path("base/model.safetensors.index.json").rename("base/pytorch_model.bin")
    with pytest.raises(UserError, match="Pickled weights"):
        load("base")
    shutil.rmtree("base")
    with pytest.raises(UserError, match="neither a folder nor a Hub id"):
        load("./base")


@pytest.mark.parametrize(
    ("error", "message"),
    [("GatedRepoError", "Accept its terms"), ("RepositoryNotFoundError", "Check the name")],
)
def test_a_model_that_the_hub_withholds_is_explained(error, message, monkeypatch):
    import huggingface_hub

    def refuse(*_):
        kind = getattr(huggingface_hub.errors, error)
        raise kind.__new__(kind)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(UserError, match=message):
        hub.read_config("some/model")


def test_code_in_a_torchtitan_checkpoint_is_not_run():
    Path("step-1").mkdir()
    Path("step-1/.metadata").write_bytes(pickle.dumps(print))
    finished = train("run", "model.pretrained=step-1", check=False)
    assert "refers to builtins.print" in finished.output
    with pytest.raises(UserError, match="holds no config"):
        Saved("step-1")
