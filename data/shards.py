"""Files of tokens, and the one long stream that they make."""

import os
import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..common.errors import UserError


@dataclass(frozen=True)
class Shard:
    """The tokens of one part of a corpus. Until it is complete, it only ever grows at its end."""

    file: str  # relative to the cache, unless it is the user's own
    dtype: str
    offset: int = 0  # in bytes
    tokens: int = 0
    passages: int = 0  # of the part, already tokenized
    empty_documents: int = 0
    digest: str | None = None  # of the tokens, once they are complete
    largest_id: int = 0

    @property
    def end(self) -> int:
        return self.offset + self.tokens * np.dtype(self.dtype).itemsize

    def is_intact(self, folder: Path) -> bool:
        try:
            return (folder / self.file).stat().st_size >= self.end
        except FileNotFoundError:
            return False

    def sealed(self, folder: Path) -> "Shard":
        from xxhash import xxh3_128

        stream, step = TokenStream(folder, [self]), 2**16
        digest, largest = xxh3_128(self.dtype.encode()), 0
        for start in range(0, self.tokens, step):
            block = stream.read(start, min(step, self.tokens - start))
            digest.update(block.data)
            largest = max(largest, int(block.view(f"<u{block.itemsize}").max()))
        return replace(self, digest=digest.hexdigest(), largest_id=largest)


@contextmanager
def extending(path: Path, start: int = 0) -> Iterator[BinaryIO]:
    """Keeps what is there: a writer can only repeat bytes, even where locks do not span hosts."""
    path.touch()
    with path.open("r+b") as file:
        file.seek(start)
        yield file
        file.flush()
        os.fsync(file.fileno())


class TokenStream:
    """Reads with `pread`: a page fault in a mapped file would hold the GIL, and stall the step."""

    def __init__(self, folder: Path, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self._starts = [0, *accumulate(shard.tokens for shard in shards)]
        self.size = self._starts[-1]
        self._open = lru_cache(maxsize=128)(lambda name: _OpenFile(folder / name))

    def read(self, start: int, count: int) -> np.ndarray:
        assert start >= 0 and count > 0 and start + count <= self.size
        pieces = []
        while count:
            number = bisect_right(self._starts, start) - 1
            shard, length = self.shards[number], min(count, self._starts[number + 1] - start)
            dtype = np.dtype(shard.dtype)
            at = shard.offset + (start - self._starts[number]) * dtype.itemsize
            try:
                data = self._open(shard.file).read(at, length * dtype.itemsize)
            except (OSError, EOFError) as error:
                raise UserError(
                    f"The tokens in {shard.file} can no longer be read: {error}. "
                    "Run the same command again: it prepares what is missing, and resumes."
                ) from error
            pieces.append(np.frombuffer(data, dtype))
            start, count = start + length, count - length
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


class _OpenFile:
    """Closes when the last thread has let go of it."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, offset)
        if len(data) < size:
            raise EOFError("the file was cut short")
        return data
