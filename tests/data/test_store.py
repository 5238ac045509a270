import errno
import os
import shutil
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from myelin.common.errors import UserError
from myelin.data import sources
from myelin.data.cache import claim, write_note
from myelin.data.config import DataConfig
from myelin.data.corpus import is_prepared
from myelin.data.text import writer
from myelin.data.text.encoder import Encoder
from myelin.data.text.store import TextStore
from myelin.data.tokenizer import load_tokenizer
from tests.support.corpora import documents, framed, opened, stored, targets, write_lines
from tests.support.ranks import launch, run_ranks

TEXTS = documents(300)


def watch(patch, before_encoding=lambda seen: None):
    """Small parts and batches, each committed. Returns the list of texts that get tokenized."""
    seen, encode = [], Encoder.encode

    def watched(self, passages):
        before_encoding(seen)
        seen.extend(passage.text for passage in passages)
        return encode(self, passages)

    patch(Encoder, "encode", watched)
    patch(sources, "PART_BYTES", 8192)
    patch(writer, "COMMIT_SECONDS", 0)
    patch(writer, "usable_cores", lambda: [0])
    patch(writer, "_CHARACTERS_A_CORE", 500)
    return seen


@pytest.fixture
def seen(monkeypatch):
    return watch(monkeypatch.setattr)


def test_a_touched_copied_or_moved_corpus_is_the_same_one(seen, monkeypatch):
    write_lines("corpus/a.jsonl", TEXTS)
    fingerprint = opened("corpus").fingerprint
    Path("corpus/a.jsonl").touch()
    assert opened("corpus").fingerprint == fingerprint
    shutil.copytree("corpus", "copy")
    Path("copy/a.jsonl").rename("copy/b.jsonl")
    assert opened("copy", samples=10**6).fingerprint == fingerprint
    assert sorted(seen) == sorted(TEXTS)
    monkeypatch.setenv("MYELIN_CACHE", "another cluster")
    assert opened("copy").fingerprint == fingerprint


def test_an_edit_is_seen_even_if_it_keeps_the_size_and_time(seen):
    path = Path(write_lines("a.jsonl", TEXTS))
    fingerprint, before = opened("a.jsonl").fingerprint, path.stat()
    edited = [text.replace("<0.150>", "<9.150>") for text in TEXTS]
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(write_lines(path, edited), ns=(before.st_atime_ns, before.st_mtime_ns))
    seen.clear()
    assert stored(path) == framed(edited) and opened("a.jsonl").fingerprint != fingerprint
    assert 0 < len(seen) < len(TEXTS) / 2  # only the part that changed


def test_settings_that_change_samples_change_the_fingerprint_and_tokenize_nothing(seen):
    paths = [write_lines("a.jsonl", TEXTS[:150]), write_lines("b.jsonl", TEXTS[150:])]
    changes = [{}, {"seed": 1}, {"seq_len": 8}, {"held_out": 3}, {"isolate_documents": True}]
    changes += [{"weights": [1, 2]}, {"path": paths[::-1]}]
    base = {"path": paths, "weights": [1, 1]}
    assert len({opened(**base | change).fingerprint for change in changes}) == len(changes)
    assert len(seen) == len(TEXTS)


def die_midway(path):
    def die(seen):
        if len(seen) > 180:
            os.kill(os.getpid(), signal.SIGKILL)

    watch(setattr, die)
    stored(path)


def test_preparation_goes_on_after_a_kill(seen):
    path = write_lines(Path("a.jsonl").absolute(), TEXTS)
    config = DataConfig(path=path, tokenizer="bytes")
    assert launch(1, die_midway, path).code == -signal.SIGKILL
    assert not is_prepared(config, 10) and not seen
    assert stored(path) == framed(TEXTS) and is_prepared(config, 10)
    assert 100 < len(seen) < 140


def prepare_as_a_host(path, ranks_a_host):
    import socket

    rank, arrived = int(os.environ["RANK"]), Path(path).with_name("arrived")
    socket.gethostname = lambda: f"host{rank // ranks_a_host}"

    def wait_for_the_other_host(_):
        (arrived / socket.gethostname()).touch()
        while len(list(arrived.iterdir())) < 2:
            time.sleep(0.01)

    seen = watch(setattr, wait_for_the_other_host)
    return stored(path), seen


def test_hosts_share_the_work_and_every_rank_gets_all_of_it():
    Path("arrived").mkdir()
    results = run_ranks(4, prepare_as_a_host, write_lines(Path("a.jsonl").absolute(), TEXTS), 2)
    assert all(tokens == framed(TEXTS) for tokens, _ in results)
    work = [seen for _, seen in results]
    assert work[0] + work[1] and work[2] + work[3]
    assert sorted(text for seen in work for text in seen) == sorted(TEXTS)


def test_a_process_that_waits_shows_the_progress_of_the_one_that_works(monkeypatch, caplog):
    source = sources.find_source([write_lines("a.jsonl", TEXTS)], "data.path")
    waiting = TextStore(source, Encoder(load_tokenizer("bytes"), DataConfig()))
    write_note(waiting._turn, {"line": "of a process that is long dead"})
    other = ExitStack()
    other.enter_context(claim(waiting._turn))
    moves = [other.close, lambda: write_note(waiting._turn, {"line": "half way"})]
    monkeypatch.setattr(time, "sleep", lambda _: moves.pop()())
    with caplog.at_level("INFO", "myelin"):
        assert waiting.prepare().tokens.size == len(framed(TEXTS))
    assert "half way" in caplog.text and "long dead" not in caplog.text


def test_lost_tokens_are_named_and_made_again(seen, cache):
    data = opened(write_lines("a.jsonl", TEXTS))
    first, second, *_ = cache.glob("tokens/*.bin")
    first.unlink()
    os.truncate(second, 100)
    with pytest.raises(UserError, match="can no longer be read"):
        targets(data.train, range(data.epoch_size))
    assert stored("a.jsonl") == framed(TEXTS)


def test_a_file_that_changes_while_it_is_read_is_refused(monkeypatch):
    path = write_lines("a.jsonl", TEXTS)
    watch(monkeypatch.setattr, lambda _: os.utime(path, (1, 1)))
    with pytest.raises(UserError, match="changed while it was being read"):
        stored(path)


def test_a_full_disk_is_explained(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"No space.*MYELIN_CACHE"):
        patch.setattr(os, "fsync", full)
        stored(write_lines("a.jsonl", TEXTS))
    assert stored("a.jsonl") == framed(TEXTS)


def test_a_newer_store_is_refused(cache):
    stored(write_lines("a.jsonl", TEXTS))
    (note,) = cache.glob("tokens/source-*.json")
    note.write_text('{"format": 2}')
    with pytest.raises(UserError, match="newer Myelin"):
        stored("a.jsonl")
