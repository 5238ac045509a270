import os
import random
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from myelin.common.errors import UserError
from myelin.data import sources
from myelin.data.samples import IGNORE, PADDING
from tests.support.corpora import (
    BOS,
    EOS,
    documents,
    framed,
    opened,
    stored,
    targets,
    write_lines,
    write_megatron,
    write_word_tokenizer,
)

VOCABULARY = 6000


def test_every_token_is_a_target_once_in_training_or_held_out(monkeypatch):
    """Each word is a token of its own, so that it can be traced."""
    monkeypatch.setattr(sources, "PART_BYTES", 5000)
    tokenizer, eos, draw = (
        write_word_tokenizer("words", VOCABULARY),
        VOCABULARY - 1,
        random.Random(0),
    )
    for _ in range(25):
        size, seq_len = draw.choice([3, 50, 700, eos]), draw.choice([1, 2, 7, 16, 100])
        cuts = sorted({0, size, *draw.choices(range(size), k=draw.choice([0, 3, size // 9]))})
        rows = [range(start, stop) for start, stop in pairwise(cuts)]
        path = write_lines("a.jsonl", [" ".join(f"w{word}" for word in row) for row in rows])
        held_out = draw.choice([0, 1, 9, 256])
        data = opened(path, tokenizer=tokenizer, seq_len=seq_len, held_out=held_out)
        assert data.held_out_size <= held_out

        parts = [(data.train, data.epoch_size), (data.held_out, data.held_out_size)]
        batches = [samples.read(range(count)).arrays for samples, count in parts if samples]
        words, predicted, stream = [], [], [token for row in rows for token in (*row, eos)]
        follows = set(pairwise(stream))
        for batch in batches:
            real = batch["targets"] != IGNORE
            inputs, wanted = batch["inputs"][real].tolist(), batch["targets"][real].tolist()
            assert set(zip(inputs, wanted, strict=True)) <= follows
            words.append({*inputs, *wanted} - {eos})
            predicted += [word for word in wanted if word != eos]
        assert len(predicted) == len(set(predicted))
        assert len(words) == 1 or not words[0] & words[1]
        assert (
            len(predicted) >= size - 1 - 2 * data.held_out_size
        )  # nothing leads to a span's first
        again = range(data.epoch_size, 2 * data.epoch_size)
        assert sorted(targets(data.train, again)) == sorted(targets(data.train, range(len(again))))


def test_a_sample_does_not_depend_on_what_is_read_with_it():
    path = write_lines("a.jsonl", documents(100))
    together = opened(path, isolate_documents=True).train.read([5, PADDING, 10**15, 0])
    assert together.target_count == np.count_nonzero(together.arrays["targets"][[0, 2, 3]] >= 0)
    for row, index in enumerate([5, PADDING, 10**15, 0]):
        alone = opened(path, isolate_documents=True).train.read([index]).arrays
        for name, array in together.arrays.items():
            assert array.dtype == np.int32 and array[row].tolist() == alone[name][0].tolist()


def held_out_text(data):
    tokens = targets(data.held_out, range(data.held_out_size))
    return bytes(token for token in tokens if token < BOS).decode(errors="ignore")


def test_held_out_documents_are_whole_and_come_from_all_over_the_corpus():
    texts = documents(5000, words=5)
    data = opened(write_lines("a.jsonl", texts), seq_len=32)
    numbers = [int(number) for number in re.findall(r"<0\.(\d+)>", held_out_text(data))]
    assert held_out_text(data) == "".join(texts[number] for number in numbers)
    assert np.histogram(numbers, 8, (0, 5000))[0].min() >= 5
    assert held_out_text(opened("a.jsonl", seq_len=32, seed=1)) == held_out_text(data)


def test_one_big_text_file_has_a_held_out_part_of_bounded_size():
    Path("big.txt").write_text("".join(f"{number:06}\n" for number in range(400_000)))
    data = opened("big.txt", seq_len=64)
    numbers = [int(number) for number in re.findall(r"\n(\d{6})\n", held_out_text(data))]
    assert data.held_out_size == 256 and np.histogram(numbers, 8, (0, 400_000))[0].min() > 100


def test_evaluation_files_are_counted_whole_and_kept_out_of_training():
    train, test = documents(40), documents(9, seed=1)
    write_lines("corpus/train.jsonl", train)
    data = opened("corpus", eval_path=write_lines("corpus/test.jsonl", test))
    assert targets(data.held_out, range(data.held_out_size)) == framed(test)[1:]
    assert sorted(targets(data.train, range(data.epoch_size))) == sorted(framed(train)[1:])
    with pytest.raises(UserError, match=r"holds all of data\.path"):
        opened("corpus", eval_path="corpus/*.jsonl")
    with pytest.raises(UserError, match="is a copy"):
        opened("corpus/train.jsonl", eval_path=write_lines("copy.jsonl", train))


def test_isolated_documents_begin_at_their_bos_or_else_at_the_eos_before():
    settings = {"seq_len": 12, "held_out": 0, "isolate_documents": True}
    batch = opened(write_lines("a.jsonl", ["ab", "c", "d"]), **settings).train.read([0]).arrays
    assert batch["inputs"][0, :9].tolist() == [BOS, 97, 98, EOS, BOS, 99, EOS, BOS, 100]
    assert batch["starts"][0].tolist() == [0, 0, 0, 0, 4, 4, 4, 7, 7, 7, 7, 7]
    assert batch["targets"][0, :9].tolist() == [97, 98, EOS, IGNORE, 99, EOS, IGNORE, 100, EOS]
    path, tokenizer = write_lines("b.jsonl", ["w1 w2", "w3"]), write_word_tokenizer("words", 10)
    batch = opened(path, tokenizer=tokenizer, **settings).train.read([0]).arrays
    assert batch["starts"][0, :5].tolist() == [0, 0, 2, 2, 2]
    assert batch["targets"][0, :5].tolist() == [2, 9, 3, 9, IGNORE]


def test_a_mixture_gives_each_source_its_share_of_tokens_whatever_its_size():
    paths = [write_lines("a.jsonl", ["a" * 998] * 8), write_lines("b.jsonl", ["b" * 998] * 80)]
    data = opened(paths, samples=2000, weights=[3, 1], held_out=20)
    for samples, count in ((data.train, 2000), (data.held_out, data.held_out_size)):
        tokens = targets(samples, range(count))
        assert tokens.count(ord("a")) / len(tokens) == pytest.approx(0.75, abs=0.02)
    assert re.findall(r"([\d.]+) epochs", data.description) == ["3.08", "0.1"]
    assert opened(paths, held_out=0).epoch_size == 88_000 // 16
    with pytest.raises(UserError, match="each of the 2"):
        opened(paths, weights=[1])
    with pytest.raises(UserError, match="which overlap"):
        opened([".", "a.jsonl"], weights=[1, 1])


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64])
def test_megatron_files_give_the_samples_of_their_text(dtype, cache, monkeypatch):
    monkeypatch.setattr(sources, "PART_BYTES", 4096)
    texts = documents(60)
    prefix = write_megatron("my_text_document", [framed([text]) for text in texts], dtype)
    for path in (prefix, f"{prefix}.bin", f"{prefix}.idx", "."):
        assert stored(path) == framed(texts)
    assert not list(cache.rglob("*.bin"))
    ours = opened(write_lines("a.jsonl", texts))
    assert targets(opened(prefix).train, range(50)) == targets(ours.train, range(50))


def test_megatron_files_that_do_not_fit_are_refused():
    with pytest.raises(UserError, match=r"token id 70,000, but .* only 258"):
        opened(write_megatron("wide", [[1, 70_000, EOS]]))
    with pytest.raises(UserError, match="--append-eod"):
        opened(write_megatron("open", [[1, 2], [3]]), isolate_documents=True)
    os.truncate(write_megatron("cut", [[1, 2, EOS]]) + ".bin", 8)
    with pytest.raises(UserError, match=r"cut\.bin has 8 bytes, but cut\.idx describes 12"):
        opened("cut")
    os.truncate("cut.idx", 20)
    with pytest.raises(UserError, match=r"cut\.idx could not be read: it is cut short"):
        opened("cut")
    Path("cut.idx").unlink()
    with pytest.raises(UserError, match=r"cut\.idx is not beside it"):
        opened("cut.bin")
