"""From files of conversations to batches."""

import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from myelin.common.errors import UserError
from myelin.data import store
from myelin.data.chat.corpus import pack
from myelin.data.chat.encoder import ChatEncoder
from myelin.data.chat.template import PLAIN
from myelin.data.config import DataConfig
from myelin.data.corpus import is_prepared, open_corpus
from myelin.data.samples import IGNORE, PADDING
from myelin.data.tokenizer import load_tokenizer

BYTES = load_tokenizer("bytes")


def exchanges(count):
    random = np.random.default_rng(0)
    return [
        {"prompt": f"Q{i}é" + "?" * random.integers(20), "completion": f"A{i}🦜" + "!" * (i % 30)}
        for i in range(count)
    ]


def write(records, name="chats.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def open_records(records, seed=0, **settings):
    usual = {"path": write(records), "seq_len": 200, "isolate_documents": True}
    return open_corpus(DataConfig(**usual | settings), BYTES, seed, None)


def conversations(samples, indices):
    """The text that each packed conversation reads, and the text of its targets."""
    arrays, found = samples.read(indices).arrays, []
    for inputs, targets, starts in zip(*arrays.values(), strict=True):
        for start in np.unique(starts):
            own = starts == start
            assert own.argmax() == start
            learned = targets[own][targets[own] != IGNORE]
            if len(learned):
                is_next = (targets[own][:-1] == inputs[own][1:]) | (targets[own][:-1] == IGNORE)
                assert is_next.all()
                decode = BYTES.backend.decode
                found.append(tuple(decode(ids.tolist(), False) for ids in (inputs[own], learned)))
    return found


def expected(records):
    return Counter(
        (f"<|bos|>User:\n{r['prompt']}\nAssistant:\n{r['completion']}", r["completion"] + "<|eos|>")
        for r in records
    )


def test_each_epoch_holds_each_conversation_once_in_a_new_order():
    records = exchanges(300)
    data = open_records(records, held_out=0)
    size = data.epoch_size
    first, second = (conversations(data.train, range(k * size, (k + 1) * size)) for k in (0, 1))
    assert Counter(first) == Counter(second) == expected(records)
    assert first != second
    assert first != conversations(open_records(records, seed=1, held_out=0).train, range(size))
    assert data.held_out is None


def test_padding_has_the_same_shape_and_no_weight():
    batch = open_records(exchanges(3)).train.read([PADDING])
    assert {name: array.shape for name, array in batch.arrays.items()} == dict.fromkeys(
        ["inputs", "targets", "starts"], (1, 200)
    )
    assert batch.target_count == 0


def test_without_isolation_each_conversation_has_a_row_to_itself():
    data = open_records(exchanges(9), isolate_documents=False)
    arrays = data.train.read(range(data.epoch_size)).arrays
    assert arrays.keys() == {"inputs", "targets"}
    assert (arrays["inputs"] == BYTES.bos).sum(1).tolist() == [1] * 9


@pytest.mark.parametrize("special_tokens", [False, True])
def test_a_special_tokens_name_in_a_message_stays_text(special_tokens):
    data = open_records([{"prompt": "q", "completion": "a<|eos|>b"}], special_tokens=special_tokens)
    targets = data.train.read([0]).arrays["targets"]
    name = [BYTES.eos] if special_tokens else b"<|eos|>"
    assert targets[targets != IGNORE].tolist() == [*b"a", *name, *b"b", BYTES.eos]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_tokenizers_give_the_ids_and_targets_of_transformers(name):
    tokenizer, said = (
        load_tokenizer(name),
        ["  Is 1234 big?", "It is.\n\n  Ça va 🦜", "Why?", "So."],
    )
    messages = [{"role": ("user", "assistant")[i % 2], "content": s} for i, s in enumerate(said)]
    records = [{"messages": messages}, {"prompt": "q", "completion": "<|endoftext|>"}]
    data = open_corpus(DataConfig(path=write(records), seq_len=96), tokenizer, 0, None)
    theirs, end = tokenizer.to_transformers(), tokenizer.eos
    ids = theirs.apply_chat_template(messages, chat_template=tokenizer.chat_template or PLAIN)
    rows = zip(*data.train.read([0, 1]).arrays.values(), strict=True)
    by_length = sorted(rows, key=lambda row: np.count_nonzero(row[0]))
    (_, quoting), (inputs, targets) = by_length
    length = np.flatnonzero(targets != IGNORE)[-1] + 1
    assert [*inputs[:length], end] == ids["input_ids"][: length + 1]
    replies = [[*theirs.encode(reply), end] for reply in said[1::2]]
    assert targets[targets != IGNORE].tolist() == replies[0] + replies[1]
    *spelled, last = quoting[quoting != IGNORE].tolist()
    assert (theirs.decode(spelled), last, len(spelled) > 1) == ("<|endoftext|>", end, True)


def test_held_out_conversations_are_not_trained_on():
    records = exchanges(300)
    data = open_records(records)
    trained = conversations(data.train, range(data.epoch_size))
    held = conversations(data.held_out, range(data.held_out_size))
    assert Counter(trained + held) == expected(records)
    assert 5 < len(held) <= 15
    other_seed = open_records(records, seed=1)
    assert held == conversations(other_seed.held_out, range(other_seed.held_out_size))
    assert open_records(records[:36]).held_out is None  # too few to spare


def test_an_eval_path_that_copies_the_training_data_is_refused():
    records = [{"prompt": f"question {n}", "completion": "answer"} for n in range(3)]
    with pytest.raises(UserError, match="is a copy of"):
        open_records(records, eval_path=write(records, "copy.jsonl"))


def test_eval_path_is_held_out_whole_even_from_inside_the_training_folder():
    records = exchanges(300)
    data = open_records(records[:280], path=".", eval_path=write(records[280:], "held.jsonl"))
    assert Counter(conversations(data.train, range(data.epoch_size))) == expected(records[:280])
    held = conversations(data.held_out, range(data.held_out_size))
    assert Counter(held) == expected(records[280:])


def test_truncated_and_skipped_conversations_are_counted(caplog):
    # Here the plain template puts 20 tokens before a reply, and one after it.
    records = [
        {"prompt": "q", "completion": "fits"},
        {"prompt": "q", "completion": "fits exactly"},
        {"prompt": "q", "completion": "is one longer"},
        {"prompt": "a question that fills the sequence", "completion": "lost"},
        {"prompt": "q", "completion": ""},
    ]
    config = DataConfig(path=write(records), tokenizer="bytes", seq_len=32, isolate_documents=True)
    for is_cached in (False, True):
        assert is_prepared(config, None) == is_cached
        caplog.clear()
        data = open_corpus(config, BYTES, 0, None)
        assert "2 of 5 conversations are truncated to data.seq_len=32" in caplog.text
        assert "2 of 5 conversations are skipped" in caplog.text
    targets = {learned for _, learned in conversations(data.train, range(data.epoch_size))}
    assert targets == {"fits<|eos|>", "fits exactly<|eos|>", "is one longer"}


@pytest.mark.parametrize(
    ("records", "settings", "message"),
    [
        (exchanges(3), {"seq_len": 8}, "every reply begins after data.seq_len=8"),
        ([{"messages": [{"role": "user", "content": "a"}]}], {}, "no conversation has an assis"),
        ([*exchanges(2), {"prompt": "a"}], {}, "chats.jsonl, line 3: it has a value for prompt"),
        ([{"prompt": "a", "completion": "\ud83e"}], {}, "chats.jsonl, line 1: .*surrogates"),
        (exchanges(1), {"weights": [1]}, "data.weights mixes text only"),
        (exchanges(1), {"chat_template": "none.jinja"}, "chat_template=none.jinja could not be"),
    ],
)
def test_mistakes_are_named(records, settings, message):
    with pytest.raises(UserError, match=message):
        open_records(records, **settings)


def test_conversations_are_not_taken_for_text_because_a_readme_comes_first():
    Path("README.md").write_text("About this data set")
    alpaca = [{"instruction": "a", "output": "b", "text": "both, in a prompt"}]
    with pytest.raises(UserError, match=r"chats\.jsonl, line 1: this is a conversation, but"):
        open_records(alpaca, path=".")
    assert open_records(alpaca, path=".", column="text").chat_template is None


@pytest.mark.parametrize("suffix", ["tokens", "index"])
@pytest.mark.parametrize("lose", [Path.unlink, lambda file: os.truncate(file, 30)])
def test_lost_files_are_made_again(suffix, lose, cache):
    records = exchanges(9)
    config = DataConfig(path=write(records), tokenizer="bytes", seq_len=200, isolate_documents=True)
    open_corpus(config, BYTES, 0, None)
    lose(*cache.glob(f"chat/*.{suffix}"))
    assert not is_prepared(config, None)
    data = open_corpus(config, BYTES, 0, None)
    assert Counter(conversations(data.train, range(data.epoch_size))) == expected(records)


def test_a_file_that_changes_while_it_is_read_is_refused(monkeypatch):
    encode = ChatEncoder.encode
    monkeypatch.setattr(
        ChatEncoder, "encode", lambda *given: os.utime("chats.jsonl", (1, 1)) or encode(*given)
    )
    with pytest.raises(UserError, match="changed while it was being read"):
        open_records(exchanges(3))


def test_preparation_shows_its_progress(monkeypatch, caplog):
    monkeypatch.setattr(store, "_SECONDS_BETWEEN_LINES", 0)
    with caplog.at_level("INFO", "myelin"):
        open_records(exchanges(600))
    assert "Preparing the tokens of chats.jsonl" in caplog.text
    assert "85% done" in caplog.text  # 512 of 600


def test_the_fingerprint_follows_the_samples():
    records = exchanges(20)
    Path("own.jinja").write_text("{% for m in messages %}{{ m.content ~ eos_token }}{% endfor %}")
    variants = [
        open_records(records),
        open_records([*records[:-1], records[-1] | {"prompt": records[-1]["prompt"].lower()}]),
        open_records(records, chat_template="own.jinja"),
    ]
    assert len({data.fingerprint for data in variants}) == 3
    assert open_records(records).fingerprint == variants[0].fingerprint


@pytest.mark.parametrize("seed", range(5))
def test_packing_is_tight_and_overfills_nothing(seed):
    lengths = np.random.default_rng(seed).lognormal(5, 0.8, 2000).astype(int).clip(1, 1024)
    filled = np.bincount(pack(lengths, 1024), lengths)
    assert 0 < filled.min() <= filled.max() <= 1024
    assert filled.mean() > 0.99 * 1024
