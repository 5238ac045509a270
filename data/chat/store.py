"""Tokenizes conversations once, into the cache."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ...common.errors import UserError
from ..cache import cache_folder, key_of, locked, read_note, unwritable, write_note
from ..sources import Source
from .tokens import TOKEN, ChatEncoder

log = logging.getLogger("myelin")

_TRANSCRIPT = np.dtype([("start", "<i8"), ("length", "<i4"), ("conversation", "<i8")])
_RECORDS_AT_ONCE = 256


@dataclass(frozen=True)
class ChatStore:
    tokens: np.ndarray  # of TOKEN
    transcripts: np.ndarray  # of _TRANSCRIPT. Each fits a sequence and ends on a target.
    digest: str
    counts: Counter[str]


def open_store(source: Source, encoder: ChatEncoder, seq_len: int) -> ChatStore:
    stem = _stem(source, encoder, seq_len)
    with locked(stem):
        note = read_note(stem.with_suffix(".json"))
        if note is None:
            log.info(f"Tokenizing the conversations of {source.name}")
            try:
                note = _write(source, encoder, seq_len, stem)
                write_note(stem.with_suffix(".json"), note)  # last: it marks the store as whole
            except OSError as error:
                raise unwritable(error) from error
    counts = Counter(note["counts"])
    if not counts["targets"]:
        raise UserError(
            f"{source.name} has nothing to learn: every reply begins after data.seq_len="
            f"{seq_len} tokens. Raise it."
            if counts["truncated"]
            else f"{source.name} has nothing to learn: no conversation has an assistant's reply."
        )
    tokens = np.memmap(stem.with_suffix(".tokens"), TOKEN, "r", shape=counts["tokens"])
    transcripts = np.fromfile(stem.with_suffix(".index"), _TRANSCRIPT)
    return ChatStore(tokens, transcripts, note["digest"], counts)


def is_stored(source: Source, encoder: ChatEncoder, seq_len: int) -> bool:
    return _stem(source, encoder, seq_len).with_suffix(".json").exists()


def _stem(source: Source, encoder: ChatEncoder, seq_len: int) -> Path:
    return cache_folder("chat") / key_of(source.stamp, encoder.fingerprint, seq_len)


def _write(source: Source, encoder: ChatEncoder, seq_len: int, stem: Path) -> dict[str, Any]:
    counts, digest = Counter[str](), hashlib.sha256()
    with (
        stem.with_suffix(".tokens").open("wb") as tokens_file,
        stem.with_suffix(".index").open("wb") as index_file,
    ):
        for conversation in _encoded(source, encoder):
            # The last token is only ever a target, so a sequence takes one more than its length.
            cut = [tokens[: seq_len + 1] for tokens in conversation]
            kept = [tokens for tokens in map(_to_last_target, cut) if len(tokens)]
            counts["truncated"] += any(len(tokens) > seq_len + 1 for tokens in conversation)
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
        for file in (tokens_file, index_file):
            file.flush()
            os.fsync(file.fileno())
    return {"digest": digest.hexdigest(), "counts": counts}


def _encoded(source: Source, encoder: ChatEncoder) -> Iterator[list[np.ndarray]]:
    records = source.records()
    while group := list(islice(records, _RECORDS_AT_ONCE)):
        yield from encoder.encode(group)


def _to_last_target(tokens: np.ndarray) -> np.ndarray:
    return tokens[: np.flatnonzero(tokens["is_target"]).max(initial=-1) + 1]
