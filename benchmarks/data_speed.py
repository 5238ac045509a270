"""Measures the data path: `python benchmarks/data_speed.py [prepare|memory|loader|open]...`

The text is the Python standard library's source, as JSON Lines.
"""

import argparse
import json
import os
import resource
import sysconfig
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path

from myelin.data.cache import write_note
from myelin.data.config import DataConfig
from myelin.data.corpus import open_corpus
from myelin.data.samples import Data
from myelin.data.shards import Shard
from myelin.data.sources import PART_BYTES, find_source
from myelin.data.text.encoder import Encoder
from myelin.data.text.store import TextStore
from myelin.data.tokenizer import Tokenizer, load_tokenizer

DOCUMENT = 4000  # characters, about a web page


def documents(megabytes: int) -> Iterator[str]:
    files, left = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")), megabytes * 10**6
    for number, text in enumerate(cycle(file.read_text("utf-8") for file in files)):
        for start in range(0, len(text), DOCUMENT):
            yield (document := f"# {number}\n{text[start : start + DOCUMENT]}")
            if (left := left - len(document)) <= 0:
                return


def write_corpus(megabytes: int) -> str:
    with Path("corpus.jsonl").open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in documents(megabytes))
    return "corpus.jsonl"


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def prepare_afresh(config: DataConfig, tokenizer: Tokenizer) -> Data:
    os.environ["MYELIN_CACHE"] = tempfile.mkdtemp(dir=".")
    return open_corpus(config, tokenizer, 0, None)


def prepare(name: str) -> None:
    """From a file to tokens on disk, beside the tokenizer alone on texts that are in memory."""
    megabytes, tokenizer = 100, load_tokenizer(name)
    texts, config = list(documents(megabytes)), DataConfig(path=write_corpus(megabytes))

    def alone(batch: int, count: int = len(texts)) -> None:
        for start in range(0, count, batch):
            rows = texts[start : start + batch]
            tokenizer.backend.encode_batch_fast(rows, add_special_tokens=False)

    alone(1024, 1024)
    best = min((64, 256, 1024), key=lambda batch: seconds(partial(alone, batch, 1024)))
    ours = partial(prepare_afresh, config, tokenizer)
    pairs = [(seconds(partial(alone, best)), seconds(ours)) for _ in range(2)]
    theirs, mine = (megabytes / min(times) for times in zip(*pairs, strict=True))
    print(f"{name} alone, in batches of {best}: {theirs:.2f} MB/s")
    print(f"prepare: {mine:.2f} MB/s, {mine / theirs:.0%} of that")
    as_bytes = seconds(partial(prepare_afresh, config, load_tokenizer("bytes")))
    print(f"prepare with `bytes`: {megabytes / as_bytes:.0f} MB/s")


def peak_while_preparing(path: str, name: str) -> float:
    prepare_afresh(DataConfig(path=path), load_tokenizer(name))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory(name: str) -> None:
    for megabytes in (100, 1000):
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            peak = fresh.submit(peak_while_preparing, write_corpus(megabytes), name).result()
        print(f"preparing {megabytes:,} MB with {name}: {peak:.0f} MiB at the peak")


def loader(_: str) -> None:
    """One thread, with the tokens in the page cache."""
    path, tokenizer, rows = write_corpus(50), load_tokenizer("bytes"), 16
    for seq_len, isolates in [(128, False), (2048, False), (8192, False), (8192, True)]:
        config = DataConfig(path=path, seq_len=seq_len, isolate_documents=isolates)
        train, start, steps = open_corpus(config, tokenizer, 0, None).train, time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < 1:
            train.read(range(steps * rows, (steps + 1) * rows))
            steps += 1
        rate = steps * rows * seq_len / elapsed / 1e6
        print(f"sequences of {seq_len}{', isolated' * isolates}: {rate:.0f}M tokens/s")


def open_store(_: str) -> None:
    """The store of a 4 TB corpus, with holes for its text and its tokens."""
    tokenizer, tokens_a_part, path = load_tokenizer("bytes"), PART_BYTES // 4, Path("huge.jsonl")
    parts, config = 10**12 // tokens_a_part + 1, DataConfig(path=str(path), seq_len=8192)
    path.write_text('{"text": "a"}\n')
    os.truncate(path, parts * PART_BYTES)
    store = TextStore(find_source(config.paths, "data.path"), Encoder(tokenizer, config))
    shards = [Shard(f"{n}.bin", "<u2", tokens=tokens_a_part, digest=str(n)) for n in range(parts)]
    for shard in shards:
        with (store.folder / shard.file).open("wb") as file:
            file.truncate(shard.end)
            file.seek(shard.end - 2)
            file.write(tokenizer.eos.to_bytes(2, "little") * (shard is shards[-1]))
    write_note(store.manifest, {"shards": list(map(asdict, shards)), "is_complete": True})

    def read_step(step: int) -> None:
        open_corpus(config, tokenizer, 0, None).train.read(range(step * 512, step * 512 + 8))

    for step in (0, 200_000, 10**9):
        elapsed = seconds(partial(read_step, step))
        print(f"{parts * tokens_a_part:.1e} tokens, opened at step {step:,}: {elapsed:.2f} s")
    tracemalloc.start()
    read_step(0)
    print(f"{parts:,} shards: {tracemalloc.get_traced_memory()[1] / 2**20:.0f} MiB at the peak")
    tracemalloc.stop()


if __name__ == "__main__":
    parts = {"prepare": prepare, "memory": memory, "loader": loader, "open": open_store}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            os.environ["MYELIN_CACHE"] = "cache"
            parts[part](arguments.tokenizer)
