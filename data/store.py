"""The tokens of a source in the cache, prepared by however many processes want them.

There is no leader and no process group. Each process takes the parts that no other has locked and
waits for the rest, so ranks and Slurm array tasks share the work, and take over from the dead.

Notes in the cache lead from a source to its tokens, each keyed by the encoder as well:
the source's stamp to all its shards; a part's stamp to its shard; and a part's content to its
shard, which is how a file that was only touched or moved is not tokenized again.
"""

import math
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import Timeout

from .cache import cache_folder, key_of, locked, read_note, unwritable, write_note
from .documents import Encoder
from .hub import HubPart
from .megatron import megatron_shard
from .progress import Progress
from .shards import Shard, TokenStream
from .sources import FilePart, FileSource, Source
from .writer import extend_shard, usable_cores

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Stored:
    tokens: TokenStream
    is_complete: bool  # or else the source has more, for a longer run


class Store:
    def __init__(self, source: Source, encoder: Encoder, wanted: float = math.inf) -> None:
        """Only a stream from the Hub stops at `wanted` tokens."""
        self.source, self.encoder, self.folder = source, encoder, cache_folder("tokens")
        self.wanted = math.inf if isinstance(source, FileSource) else wanted
        self.manifest = self._note("source", source.stamp)
        # Of the processes that share some cores, one is enough to keep them busy.
        self._turn = self._note("cores", self.manifest.name, socket.gethostname(), usable_cores())
        self._complete: dict[int, Shard] = {}

    def find(self) -> Stored | None:
        if not (note := read_note(self.manifest)):
            return None
        tokens = TokenStream(self.folder, [Shard(**shard) for shard in note["shards"]])
        is_enough = note["is_complete"] or tokens.size >= self.wanted
        if is_enough and all(shard.is_intact(self.folder) for shard in tokens.shards):
            return Stored(tokens, note["is_complete"])
        return None

    def prepare(self) -> Stored:
        progress = Progress(self.source, self.wanted, self._turn)
        while not (stored := self.find()):
            try:
                with _claim(self._turn) as is_ours:
                    if is_ours and self._sweep(progress):
                        continue
            except OSError as error:
                raise unwritable(error) from error
            progress.relay()
            time.sleep(_POLL_SECONDS)
        return stored

    def _sweep(self, progress: Progress) -> bool:
        """Does each part that is needed and free. If none was another's, writes the manifest."""
        shards, expected, is_unbroken = [], 0.0, True
        for number, part in enumerate(self.source.parts):
            # The head of a stream is always whole, because the held-out tokens lie in it.
            limit = self.wanted - expected if number and self.wanted < math.inf else math.inf
            if limit <= 0:
                break
            progress.reach(number, expected)
            if shard := self._complete.get(number) or self._obtain(part, limit, progress):
                if shard.digest:
                    self._complete[number] = shard
                shards.append(shard)
                expected += shard.tokens
            else:
                sizes = [shard.tokens for other, shard in self._complete.items() if other]
                expected += sum(sizes) / len(sizes) if sizes else math.inf
                is_unbroken = False
        if is_unbroken:
            is_complete = len(self._complete) == len(self.source.parts)
            note = {"shards": [asdict(shard) for shard in shards], "is_complete": is_complete}
            write_note(self.manifest, note)
            self._complete.clear()  # so that a shard lost since is made again
        return is_unbroken

    def _obtain(self, part: FilePart | HubPart, limit: float, progress: Progress) -> Shard | None:
        """None while another process is at it."""
        by_stamp = self._note("part", part.stamp)
        if shard := self._read(by_stamp):
            return shard
        with _claim(by_stamp) as is_ours:
            if not is_ours or (shard := self._read(by_stamp)):
                return shard
            if isinstance(part, FilePart) and part.holds_tokens:
                progress.begin(0)
                shard = megatron_shard(part.extents[0]).sealed(self.folder)
                progress.advance(shard.tokens)
            else:
                shard = self._tokenize(part, limit, progress)
            part.check_unchanged()
            if shard.digest:
                write_note(by_stamp, asdict(shard))
            return shard

    def _tokenize(self, part: FilePart | HubPart, limit: float, progress: Progress) -> Shard:
        note = self._note("content", part.content_key())

        def commit(shard: Shard) -> None:
            write_note(note, asdict(shard))
            progress.advance(shard.tokens)

        with locked(note):
            shard = self._read(note) or Shard(f"{note.stem}.bin", self.encoder.dtype.str)
            if shard.digest or shard.tokens >= limit:
                return shard
            progress.begin(shard.tokens)
            return extend_shard(shard, self.folder, part, self.encoder, limit, commit)

    def _note(self, kind: str, *keys: object) -> Path:
        return self.folder / f"{kind}-{key_of(self.encoder.key, *keys)}.json"

    def _read(self, path: Path) -> Shard | None:
        shard = Shard(**note) if (note := read_note(path)) else None
        return shard if shard and shard.is_intact(self.folder) else None


@contextmanager
def _claim(path: Path) -> Iterator[bool]:
    lock = locked(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()
