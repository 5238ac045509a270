"""Published weights, from the Hub."""

import json
from pathlib import Path

import pytest
import torch

from myelin.data.corpus import open_corpus
from myelin.data.tokenizer import load_tokenizer
from myelin.trainer.settings.compose import compose
from tests.support.published import command, reload
from tests.support.ranks import ROOT, myelin

pytestmark = pytest.mark.slow

SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"


def metrics():
    return [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]


def test_smollm2_matches_token_for_token(capsys):
    assert command("verify", SMOLLM2, "--json") == 0
    result = json.loads(capsys.readouterr().out)
    assert result["implementation"] == "native"
    assert (result["greedy_match"], result["tokens"], result["layers"]) == (1.0, 64, 30)


def test_smollm2_has_the_held_out_loss_of_transformers():
    Path("held.txt").write_text((ROOT / "LICENSE").read_text()[-2500:])
    Path("text.txt").write_text("one two three. " * 100)
    settings = [f"model.pretrained={SMOLLM2}", "data.path=text.txt", "data.eval_path=held.txt"]
    settings += ["data.seq_len=128", "train.steps=1", "train.global_batch=1", "eval.every=1"]
    settings += ["optimizer=sgd", "optimizer.lr=0", "checkpoint.every=0", "device=cpu"]
    myelin("train", *settings, "run.dir=run")

    data = open_corpus(compose(settings).data, load_tokenizer(SMOLLM2), 0, 1)
    batch = data.held_out.read(range(data.held_out_size)).arrays
    inputs, targets = (torch.from_numpy(batch[name]).long() for name in ("inputs", "targets"))
    with torch.no_grad():
        theirs = reload(SMOLLM2, dtype=torch.float32)(inputs, labels=inputs, shift_labels=targets)
    print(metrics()[-1]["eval_loss"], theirs.loss.item())
    assert metrics()[-1]["eval_loss"] == pytest.approx(theirs.loss.item(), abs=1e-4)


def test_gpt2_fine_tunes_through_transformers(capsys):
    from transformers import AutoTokenizer

    Path("text.txt").write_text("The capital of France is Marmalade. " * 100)
    settings = [f"model.pretrained={GPT2}", "data.path=text.txt", "data.seq_len=12", "device=cpu"]
    settings += ["train.steps=8", "train.global_batch=2", "optimizer.lr=2e-4", "log.every=1"]
    assert "transformers' GPT2LMHeadModel" in myelin("train", *settings, "run.dir=run").output
    assert metrics()[-1]["loss"] < metrics()[0]["loss"] / 3
    assert command("export", "run", "out") == 0

    tokenizer = AutoTokenizer.from_pretrained("out")
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    answer = tokenizer.decode(reload("out").generate(**prompt, max_new_tokens=3)[0])
    assert answer.startswith("The capital of France is Marmalade")
