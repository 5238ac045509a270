import json
import shutil
from pathlib import Path

import pytest
import torch

from myelin.common.errors import UserError
from myelin.data.tokenizer import load_tokenizer
from myelin.trainer.saved import export
from tests.support.published import command, load, logits_of, publish, reload, train
from tests.support.ranks import myelin


def test_a_sharded_run_of_an_inline_config_loads_with_from_pretrained_alone(monkeypatch):
    from transformers import AutoTokenizer

    Path("text.txt").write_text("one two three. " * 300)
    settings = ["data.path=text.txt", "data.seq_len=48", "train.steps=2", "device=cpu"]
    settings += ["model.config.max_position_embeddings=8", "model.config.initializer_range=0.2"]
    myelin("train", *settings, "parallel.tp=2", "run.dir=my run", ranks=2)
    monkeypatch.setattr(export, "_FILE_BYTES", 10**6)
    assert command("export", "my run/checkpoints/step-2", "a b/é") == 0

    sizes = [file.stat().st_size for file in Path("a b/é").glob("model-*.safetensors")]
    assert len(sizes) > 2 and max(sizes) < 10**6
    model, tokenizer = reload("a b/é"), AutoTokenizer.from_pretrained("a b/é")
    ids = tokenizer("né", return_tensors="pt").input_ids
    assert ids.tolist() == [[256, *"né".encode()]]
    assert (model(ids).logits - logits_of(load("my run"), ids)).abs().max() < 1e-4
    assert model.generation_config.eos_token_id == model.config.eos_token_id == 257
    assert model.config.max_position_embeddings == 48


def test_a_run_that_trained_every_weight_outlives_its_base():
    publish("llama3", "base")
    load_tokenizer("bytes").to_transformers().save_pretrained("base")
    Path("base/generation_config.json").write_text('{"eos_token_id": [257, 256], "top_k": 7}')
    Path("text.txt").write_text("one two three. " * 300)
    settings = ["model.pretrained=base", "data.path=text.txt", "data.seq_len=16", "device=cpu"]
    myelin("train", *settings, "train.steps=1", "run.dir=run")
    shutil.rmtree("base")
    assert command("export", "run", "out") == 0
    written = json.loads(Path("out/generation_config.json").read_text())
    assert (written["eos_token_id"], written["top_k"]) == ([257, 256], 7)


def test_bf16_is_the_rounded_weights():
    train("run", steps=1)
    assert command("export", "run", "out", "--dtype=bf16") == 0
    assert len({file.stat().st_mode for file in Path("out").iterdir()}) == 1
    model = reload("out")
    assert model.dtype == torch.bfloat16
    torch.testing.assert_close(
        model.state_dict(), load("run").bfloat16().state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("start", ["model.pretrained=base", "model.config=base"])
def test_adapters_are_merged_into_the_weights_that_they_were_trained_on(start):
    publish("qwen2", "base")
    settings = [start, "model.lora.rank=2", "log.every=1"]
    train("run", *settings, "train.stop_at=2", steps=3)
    assert command("export", "run", "out") == 0
    train("run", *settings, steps=3)
    train("merged", "model.pretrained=out", "log.every=1", "optimizer.lr=0", steps=3)
    adapted, merged = (
        [json.loads(line)["loss"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]
        for run in ("run", "merged")
    )
    assert merged[2] == pytest.approx(adapted[2], rel=1e-5)
    assert merged[0] != pytest.approx(adapted[0], rel=1e-5)


def test_a_wrong_export_fails_its_check(monkeypatch, capsys):
    publish("qwen3", "base")
    train("run", "model.pretrained=base", steps=1)
    monkeypatch.setattr(export, "spelled_out", lambda fields, _: fields | {"rms_norm_eps": 0.1})
    assert command("export", "run", "out") == 1
    assert "layer 0" in capsys.readouterr().out


def test_a_tokenizer_that_transformers_would_replace_fails_the_check(capsys):
    from tokenizers import pre_tokenizers

    tokenizer = load_tokenizer("bytes")
    tokenizer.backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.save(Path("own"))
    Path("text.txt").write_text("one two three. " * 300)
    settings = ["data.path=text.txt", "data.tokenizer=own", "model.config.model_type=qwen2"]
    myelin("train", *settings, "train.steps=1", "train.global_batch=1", "run.dir=run")
    assert command("export", "run", "out") == 1
    assert "AutoTokenizer splits text otherwise" in capsys.readouterr().out


def test_a_refused_or_broken_export_leaves_nothing_behind(tmp_path):
    train("run", steps=1)
    before = set(tmp_path.rglob("*"))
    for words, message in [
        (["run", "run"], "already in use"),
        (["run", "run/config.yaml/out"], "could not be written"),
        ([".", "out"], "not a run folder"),
        (["run", "out", "--adapter"], "no adapter"),
    ]:
        with pytest.raises(UserError, match=message):
            command("export", *words)
    largest = max(Path("run/checkpoints/step-1").iterdir(), key=lambda file: file.stat().st_size)
    largest.write_bytes(b"")
    with pytest.raises(UserError, match="damaged"):
        command("export", "run", "out")
    assert set(tmp_path.rglob("*")) == before
