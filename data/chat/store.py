"""Conversations in the cache: their tokens, and an index of where each transcript lies."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from ..cache import cache_folder, key_of
from ..shards import Shard, TokenStream, extending
from ..sources import Source
from ..store import Progress, Store
from .encoder import TOKEN, ChatEncoder

_TRANSCRIPT = np.dtype([("start", "<i8"), ("length", "<i4"), ("conversation", "<i8")])
_RECORDS_AT_ONCE = 256


class ChatStore(Store):
    transcripts: np.ndarray  # of _TRANSCRIPT. Each fits a sequence and ends on a target.
    counts: Counter[str]

    def __init__(self, source: Source, encoder: ChatEncoder, seq_len: int) -> None:
        self.encoder, self.seq_len = encoder, seq_len
        stem = cache_folder("chat") / key_of(source.stamp, encoder.key, seq_len)
        self._tokens, self._index = stem.with_suffix(".tokens"), stem.with_suffix(".index")
        turn = stem.with_suffix(".progress")
        super().__init__(source, source.parts, stem.with_suffix(".json"), turn)

    def _open(self, manifest: dict[str, Any]) -> bool:
        self.counts, self.digest = Counter(manifest["counts"]), manifest["digest"]
        shard = Shard(self._tokens.name, TOKEN.str, 0, self.counts["tokens"], digest=self.digest)
        self.tokens = TokenStream(self.folder, [shard])
        if not (shard.is_intact(self.folder) and self._index.exists()):
            return False
        self.transcripts = np.fromfile(self._index, _TRANSCRIPT)
        return self.transcripts["length"].sum() == self.tokens.size

    def _work(self, progress: Progress) -> dict[str, Any]:
        counts, digest = Counter[str](), hashlib.sha256()
        with extending(self._tokens) as tokens_file, extending(self._index) as index_file:
            for conversation in self._encoded(progress):
                # The last token is only a target, so a sequence takes one more than its length.
                cut = [tokens[: self.seq_len + 1] for tokens in conversation]
                kept = [tokens for tokens in map(_to_last_target, cut) if len(tokens)]
                counts["truncated"] += sum(map(len, cut)) < sum(map(len, conversation))
                counts["split"] += len(kept) > 1
                counts["skipped"] += not kept
                for tokens in kept:
                    entry = (counts["tokens"], len(tokens), counts["conversations"])
                    index_file.write(np.array(entry, _TRANSCRIPT).tobytes())
                    tokens_file.write(tokens.tobytes())
                    digest.update(tokens.tobytes())
                    counts["tokens"] += len(tokens)
                    counts["targets"] += int(tokens["is_target"].sum())
                counts["conversations"] += bool(kept)
            index_file.truncate()  # its length is not in the manifest
        return {"digest": digest.hexdigest(), "counts": counts}

    def _encoded(self, progress: Progress) -> Iterator[list[np.ndarray]]:
        for number, part in enumerate(self.parts):
            records = part.records()
            while group := self.encoder.encode(list(islice(records, _RECORDS_AT_ONCE))):
                yield from group
                progress.advance(number, sum(len(tokens) for each in group for tokens in each))
            part.check_unchanged()


def _to_last_target(tokens: np.ndarray) -> np.ndarray:
    return tokens[: np.flatnonzero(tokens["is_target"]).max(initial=-1) + 1]
