"""Tokenizes one part of a corpus into its shard, on all cores, in constant memory."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from ...common.cores import usable_cores
from ..records import Record
from ..shards import Shard, extending
from .encoder import Encoder, Passage

COMMIT_SECONDS = 5.0
_CHARACTERS_A_CORE = 2**18
_PASSAGE_OVERHEAD = 32  # in characters, so that a batch of tiny rows is bounded too


def extend_shard(
    shard: Shard, folder: Path, records: Iterator[Record], encoder: Encoder, limit: float
) -> Iterator[Shard]:
    """Goes on from where `shard` ends, up to `limit` tokens. Yields each state that is on disk."""
    batches = _encoded(islice(encoder.passages(records), shard.passages, None), encoder)
    while not shard.digest and shard.tokens < limit:
        due = time.monotonic() + COMMIT_SECONDS
        with extending(folder / shard.file, shard.end) as file:
            for batch, tokens in batches:
                file.write(tokens.data)
                shard = replace(
                    shard,
                    tokens=shard.tokens + len(tokens),
                    passages=shard.passages + len(batch),
                    empty_documents=shard.empty_documents + sum(p.is_empty for p in batch),
                )
                if shard.tokens >= limit or time.monotonic() >= due:
                    break
            else:
                file.flush()
                shard = shard.sealed(folder)
        yield shard


def _encoded(
    passages: Iterator[Passage], encoder: Encoder
) -> Iterator[tuple[list[Passage], np.ndarray]]:
    """In order. With two batches under way, the cores stay busy while Python reads and writes."""
    with ThreadPoolExecutor(2, "tokenizer") as pool:
        pending = deque()
        while batch := _take(passages, _CHARACTERS_A_CORE * len(usable_cores())):
            pending.append(pool.submit(lambda batch=batch: (batch, encoder.encode(batch))))
            if len(pending) > 2:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _take(passages: Iterator[Passage], characters: int) -> list[Passage]:
    batch = []
    while characters > 0 and (passage := next(passages, None)):
        batch.append(passage)
        characters -= len(passage.text) + _PASSAGE_OVERHEAD
    return batch
