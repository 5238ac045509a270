import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.corpora import documents, write_lines, write_word_tokenizer
from tests.support.ranks import myelin


def test_samples_are_shown_with_their_targets_marked():
    path = write_lines(Path("my données.jsonl").absolute(), ["ab", "c\x1b"])
    words = ["prepare", f"data.path={path}", "data.isolate_documents=true", "train.steps=2"]
    output = myelin(*words, "--show", 1).output
    assert "8 tokens; 0 held out; 32 epochs" in output
    assert output.endswith("6 ⟦targets⟧\n<|bos|>⟦ab<|eos|>⟧\n····\n<|bos|>⟦c\\x1b<|eos|>⟧\n")
    assert myelin(*words, "--step", 2).output.count("step 2, sample") == 16


def test_tiny_is_prepared_offline_and_without_torch():
    script = """
import sys
from myelin.scripts import prepare
from myelin.trainer.settings.compose import compose
from myelin.trainer.inputs import tokens_are_ready
config = compose([])
assert not tokens_are_ready(config)
prepare.open_text(config, prepare.open_tokenizer(config.data))
assert tokens_are_ready(config)
assert not {"torch", "datasets", "transformers", "huggingface_hub"} & set(sys.modules)
"""
    script = f"import os; os.environ['MYELIN_CACHE'] = 'empty'\n{script}"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_tokenizer_too_large_for_the_model_is_refused():
    tokenizer = write_word_tokenizer(Path("words").absolute(), 300)
    words = [f"data.tokenizer={tokenizer}", "model.config.vocab_size=299"]
    finished = myelin("train", *words, check=False)
    assert finished.code == 2 and "has 300 tokens" in finished.output


def test_the_held_out_loss_does_not_depend_on_the_layout():
    path = write_lines(Path("a.jsonl").absolute(), documents(200))
    words = ["train", f"data.path={path}", "data.isolate_documents=true", "data.seq_len=32"]
    words += ["train.steps=1", "model.config.num_hidden_layers=1", "checkpoint.every=0"]
    losses = []
    for ranks, micro_batch in ((1, 16), (3, 2)):
        folder = Path(f"run{ranks}").absolute()
        myelin(*words, f"run.dir={folder}", f"train.micro_batch={micro_batch}", ranks=ranks)
        losses.append(json.loads((folder / "metrics.jsonl").read_text())["eval_loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
