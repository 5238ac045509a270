"""The real `datasets` against a stand-in server. Each test runs in a process of its own."""

import os
import re
import shutil

import pyarrow as pa
import pytest
from pyarrow import parquet

from myelin.common.errors import UserError
from myelin.data import hub
from myelin.data.config import DataConfig
from myelin.data.corpus import is_prepared
from myelin.data.text import writer
from tests.support.corpora import BOS, documents, framed, opened, targets, write_lines
from tests.support.hub import serve_hub, stay_on_this_machine
from tests.support.ranks import run_ranks

FILES = [documents(400, seed=number) for number in range(8)]
CARD = """---
configs:
- config_name: default
  data_files: [{split: train, path: data/*}]
- config_name: small
  data_files: [{split: train, path: small/a.parquet}, {split: test, path: small/b.parquet}]
---
"""


@pytest.fixture
def on_hub(tmp_path):
    repository = tmp_path / "hub/acme/corpus"
    names = [*(f"data/{number}" for number in range(8)), "small/a", "small/b"]
    for name, texts in zip(names, [*FILES, FILES[0][:150], FILES[1][:5]], strict=True):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        parquet.write_table(pa.table({"text": texts}), repository / f"{name}.parquet")
    (repository / "README.md").write_text(CARD)
    with serve_hub(tmp_path / "hub") as (environment, downloads):

        def run(function):
            downloads.clear()
            run_ranks(1, _as_client, function, tmp_path, env=environment)
            return set(downloads)

        yield run


def _as_client(function, folder):
    stay_on_this_machine()
    os.chdir(folder)
    hub.HEAD_FILES, hub.HEAD_CHARACTERS = 3, 15_000
    writer.usable_cores, writer._CHARACTERS_A_CORE = lambda: [0], 1000
    function()


def short_run():
    config = DataConfig(path="acme/corpus", tokenizer="bytes", seq_len=16)
    assert not is_prepared(config, 100)
    data = opened("acme/corpus", samples=100)
    assert is_prepared(config, 100) and not is_prepared(config, 5000)
    streamed = int(re.search(r"([\d,]+) tokens streamed", data.description)[1].replace(",", ""))
    assert 1024 * 16 < streamed < 1400 * 16 and data.epoch_size is None
    held_out = bytes(t for t in targets(data.held_out, range(data.held_out_size)) if t < BOS)
    assert len(set(re.findall(rb"<(\d)\.\d+>", held_out))) == 3
    with pytest.raises(UserError, match=r"Raise train\.steps"):
        data.train.read([5000])


def longer_runs():
    runs = [opened("acme/corpus", samples=samples) for samples in (100, 5000, None)]
    whole = runs[-1]
    for data, samples in zip(runs, (100, 5000), strict=False):
        assert data.fingerprint == whole.fingerprint
        assert targets(data.train, range(samples)) == targets(whole.train, range(samples))
        assert targets(data.held_out, range(9)) == targets(whole.held_out, range(9))
    shutil.rmtree(os.environ["MYELIN_CACHE"])
    afresh = opened("acme/corpus", samples=10**6, held_out=0)
    everything = framed(text for texts in FILES for text in texts)[1:]
    assert sorted(targets(afresh.train, range(afresh.epoch_size))) == sorted(everything)
    assert opened("acme/corpus").fingerprint == whole.fingerprint
    assert targets(opened("acme/corpus").train, range(99)) == targets(whole.train, range(99))


def test_a_stream_is_read_only_as_far_as_the_run_needs_and_grows_without_changing(on_hub):
    assert len({name for name in on_hub(short_run) if name.startswith("data/")}) <= 4
    on_hub(longer_runs)


def names():
    data = opened("acme/corpus:small", samples=None, eval_path="acme/corpus:small:test")
    assert targets(data.held_out, range(data.held_out_size)) == framed(FILES[1][:5])[1:]
    assert sorted(targets(data.train, range(data.epoch_size))) == sorted(framed(FILES[0][:150])[1:])
    mixed = ["acme/corpus:small", write_lines("local.jsonl", ["\x01" * 5000])]
    assert targets(opened(mixed, weights=[1, 1]).train, range(10)).count(1) == 5 * 16

    write_lines("hub/acme/corpus/later.jsonl", ["a new commit"])
    assert opened("acme/corpus:small", held_out=0).fingerprint == data.fingerprint

    for path, message in [
        ("acme/nothing", "no file or folder here"),
        ("acme/corpus:large", "'default', 'small'"),
        ("acme/corpus:small:dev", "'train', 'test'"),
        (mixed, "Set data.weights"),
    ]:
        with pytest.raises(UserError, match=message):
            opened(path)
    with pytest.raises(UserError, match="holds all of"):
        opened("acme/corpus:small", eval_path="acme/corpus:small:train")


def test_subsets_and_splits_are_named_and_the_commit_is_pinned(on_hub):
    on_hub(names)
