"""Tokenizes one part of a corpus into its shard, on all cores, in constant memory."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from .documents import Encoder, Passage
from .hub import HubPart
from .shards import Shard
from .sources import FilePart

COMMIT_SECONDS = 5.0
_CHARACTERS_A_CORE = 2**18
_PASSAGE_OVERHEAD = 32  # in characters, so that a batch of tiny rows is bounded too


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def extend_shard(
    shard: Shard,
    folder: Path,
    part: FilePart | HubPart,
    encoder: Encoder,
    limit: float,
    commit: Callable[[Shard], None],
) -> Shard:
    """Goes on from where `shard` ends, until it has `limit` tokens or the part has no more.

    `commit` is given each state that is safe on disk.
    """
    passages = islice(encoder.passages(part.records()), shard.passages, None)
    (folder / shard.file).touch()
    # Never truncated: a writer can only repeat bytes, even where locks do not span the hosts.
    with (folder / shard.file).open("r+b") as file:
        file.seek(shard.end)

        def save(state: Shard) -> Shard:
            file.flush()
            os.fsync(file.fileno())
            part.check_unchanged()
            commit(state)
            return state

        saved_at = time.monotonic()
        for batch, tokens in _encoded(_batches(passages), encoder):
            file.write(tokens.data)
            shard = replace(
                shard,
                tokens=shard.tokens + len(tokens),
                passages=shard.passages + len(batch),
                empty_documents=shard.empty_documents + sum(passage.is_empty for passage in batch),
            )
            if shard.tokens >= limit:
                return save(shard)
            if time.monotonic() - saved_at >= COMMIT_SECONDS:
                save(shard)
                saved_at = time.monotonic()
        file.flush()
        return save(shard.sealed(folder))


def _batches(passages: Iterator[Passage]) -> Iterator[list[Passage]]:
    batch, size, full = [], 0, _CHARACTERS_A_CORE * len(usable_cores())
    for passage in passages:
        batch.append(passage)
        size += len(passage.text) + _PASSAGE_OVERHEAD
        if size >= full:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encoded(
    batches: Iterator[list[Passage]], encoder: Encoder
) -> Iterator[tuple[list[Passage], np.ndarray]]:
    """In order. With two batches under way, the cores stay busy while Python reads and writes."""
    with ThreadPoolExecutor(2, "tokenizer") as pool:
        pending = deque()
        for batch in batches:
            pending.append(pool.submit(lambda batch=batch: (batch, encoder.encode(batch))))
            if len(pending) > 2:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
