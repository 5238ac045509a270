"""Text in the cache: a shard of tokens for each part of its source.

Notes lead from a source to its tokens, each keyed by the encoder as well: the source's stamp to
all its shards; a part's stamp to its shard; and a part's content to its shard, which is how a file
that was only touched or moved is not tokenized again.
"""

import math
import socket
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...common.cores import usable_cores
from ..cache import cache_folder, claim, key_of, read_note, write_note
from ..hub import HubSource
from ..shards import Shard, TokenStream
from ..sources import FilePart, Source
from ..store import Progress, Store
from .encoder import Encoder
from .megatron import megatron_shard
from .writer import extend_shard


class TextStore(Store):
    is_complete: bool  # or else the source has more, for a longer run

    def __init__(self, source: Source, encoder: Encoder, wanted: float = math.inf) -> None:
        """Only a stream from the Hub stops at `wanted` tokens."""
        self.encoder, self.folder = encoder, cache_folder("tokens")
        self.wanted = wanted if isinstance(source, HubSource) else math.inf
        self._whole: dict[int, Shard] = {}  # by part, so that waiting does not read them again
        manifest = self._note("source", source.stamp)
        # Of the processes that share some cores, one is enough to keep them busy.
        turn = self._note("cores", manifest.name, socket.gethostname(), usable_cores())
        parts = source.stream if isinstance(source, HubSource) else source.parts
        super().__init__(source, parts, manifest, turn)

    def _open(self, manifest: dict[str, Any]) -> bool:
        self.tokens = TokenStream(self.folder, [Shard(**shard) for shard in manifest["shards"]])
        self.is_complete = manifest["is_complete"]
        is_enough = self.is_complete or self.tokens.size >= self.wanted
        return is_enough and all(shard.is_intact(self.folder) for shard in self.tokens.shards)

    def _work(self, progress: Progress) -> dict[str, Any] | None:
        shards, expected = [], 0.0
        for number in range(len(self.parts)):
            # The head of a stream is always whole, because the held-out tokens lie in it.
            limit = self.wanted - expected if number and self.wanted < math.inf else math.inf
            if limit <= 0:
                break
            shards.append(shard := self._whole.get(number) or self._obtain(number, limit, progress))
            if shard and shard.digest:
                self._whole[number] = shard
            expected += shard.tokens if shard else self._usual_size()
        if not all(shards):
            return None
        is_complete = len(self._whole) == len(self.parts)
        self._whole.clear()  # so that a shard lost since is made again
        return {"shards": [asdict(shard) for shard in shards], "is_complete": is_complete}

    def _usual_size(self) -> float:
        sizes = [shard.tokens for number, shard in self._whole.items() if number]
        return sum(sizes) / len(sizes) if sizes else math.inf

    def _obtain(self, number: int, limit: float, progress: Progress) -> Shard | None:
        """None while another process is at it."""
        part = self.parts[number]
        note = self._note("part", part.stamp)
        if shard := self._read(note):
            return shard
        with claim(note) as is_ours:
            if not is_ours or (shard := self._read(note)):
                return shard
            if isinstance(part, FilePart) and part.holds_tokens:
                shard = megatron_shard(part.extents[0]).sealed(self.folder)
                progress.advance(number, shard.tokens)
            else:
                shard = self._tokenize(number, limit, progress)
            part.check_unchanged()
            if shard.digest:
                write_note(note, asdict(shard))
            return shard

    def _tokenize(self, number: int, limit: float, progress: Progress) -> Shard:
        part = self.parts[number]
        note = self._note("content", part.content_key())
        with claim(note, wait=True):
            shard = self._read(note) or Shard(f"{note.stem}.bin", self.encoder.dtype.str)
            for saved in extend_shard(shard, self.folder, part.records(), self.encoder, limit):
                part.check_unchanged()
                write_note(note, asdict(saved))
                share = 1 - (limit - saved.tokens) / self.wanted if limit < math.inf else 0
                progress.advance(number, saved.tokens - shard.tokens, share)
                shard = saved
        return shard

    def _note(self, kind: str, *keys: object) -> Path:
        return self.folder / f"{kind}-{key_of(self.encoder.key, *keys)}.json"

    def _read(self, path: Path) -> Shard | None:
        shard = Shard(**note) if (note := read_note(path)) else None
        return shard if shard and shard.is_intact(self.folder) else None
