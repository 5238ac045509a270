"""The tokens of a source in the cache, prepared by however many processes want them.

There is no leader and no process group. Each process does the work that no other has locked and
waits for the rest, so ranks and Slurm array tasks share it, and take over from the dead.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import timedelta
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

from .cache import claim, read_note, write_note, writing
from .shards import TokenStream
from .sources import Part, Source

log = logging.getLogger("myelin")

_POLL_SECONDS, _SECONDS_BETWEEN_LINES = 0.5, 4.0


class Store(ABC):
    """A note, the `manifest`, is written last and says what there is."""

    tokens: TokenStream  # once found

    def __init__(self, source: Source, parts: Sequence[Part], manifest: Path, turn: Path) -> None:
        """Processes with the same `turn` work one at a time, and see each other's progress."""
        self.source, self.parts, self.manifest = source, parts, manifest
        self.folder, self._turn = manifest.parent, turn

    def find(self) -> bool:
        note = read_note(self.manifest)
        return note is not None and self._open(note)

    def prepare(self) -> Self:
        if self.find():
            return self
        log.info(f"Preparing the tokens of {self.source.name} in {self.folder}")
        progress = Progress(self.parts, self._turn)
        while True:
            with writing(), claim(self._turn) as is_ours:
                if self.find():
                    return self
                if is_ours and (note := self._work(progress)):
                    write_note(self.manifest, note)
                    continue
            progress.show()
            time.sleep(_POLL_SECONDS)

    @abstractmethod
    def _open(self, manifest: dict[str, Any]) -> bool:
        """Sets `tokens`. False if they are too few, or if a file is lost."""

    @abstractmethod
    def _work(self, progress: "Progress") -> dict[str, Any] | None:
        """Returns the manifest, unless another process is still at a part of it."""


class Progress:
    """Lines go through a note, because the rank that works may be one that is silent."""

    def __init__(self, parts: Sequence[Part], note: Path) -> None:
        self.parts, self.note = parts, note
        self._before = [0, *accumulate(part.size for part in parts)]
        self._shown = read_note(note)  # an earlier process's
        self._began = self._written_at = time.monotonic()
        self._made, self._first = 0, None

    def advance(self, part: int, tokens: int, share: float = 0.0) -> None:
        """Every process goes through the parts in order, so the place in them tells the share."""
        share = max(share, (self._before[part] + self.parts[part].done) / max(1, self._before[-1]))
        self._made, now = self._made + tokens, time.monotonic()
        self._first = then, share_then = self._first or (now, share)
        if now - self._written_at < _SECONDS_BETWEEN_LINES:
            return
        rate = self._made / (now - self._began)
        line = f"  {self._made / 1e6:,.1f}M tokens at {rate:,.0f} a second"
        if share_then < share < 1:
            left = (now - then) * (1 - share) / (share - share_then)
            line += f"; {share:.0%} done, {timedelta(seconds=round(left))} to go"
        write_note(self.note, {"line": line})
        self._written_at = now
        self.show()

    def show(self) -> None:
        if (note := read_note(self.note)) and note != self._shown:
            self._shown = note
            log.info(note["line"])
