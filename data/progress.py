"""Lines that say how far the preparation of a source has come."""

import logging
import math
import time
from datetime import timedelta
from itertools import accumulate
from pathlib import Path

from .cache import read_note, write_note
from .sources import FileSource, Source

log = logging.getLogger("myelin")

_SECONDS_APART = 4.0


class Progress:
    """Each line also goes into `note`, because the rank that works may be one that is silent."""

    def __init__(self, source: Source, wanted: float, note: Path) -> None:
        self.source, self.wanted, self.note = source, wanted, note
        self._part, self._tokens_before, self._tokens_of_part, self._made = 0, 0.0, 0, 0
        self._began = self._shown_at = self._share_at_start = 0.0
        self._last = (read_note(note) or {}).get("line")  # an earlier process's: not to be shown
        self._is_announced = False

    def reach(self, part: int, tokens_before: float) -> None:
        self._part, self._tokens_before = part, tokens_before

    def begin(self, tokens_of_part: int) -> None:
        """This process starts to work on the part that it has reached."""
        self._tokens_of_part = tokens_of_part
        if not self._began:
            self._began, self._share_at_start = time.monotonic(), self._share()
            self._show(f"Preparing the tokens of {self.source.name} in {self.note.parent}")

    def advance(self, tokens_of_part: int) -> None:
        self._made += tokens_of_part - self._tokens_of_part
        self._tokens_of_part = tokens_of_part
        if time.monotonic() - self._shown_at < _SECONDS_APART:
            return
        seconds, share = time.monotonic() - self._began, self._share()
        line = f"  {self._made / 1e6:,.1f}M tokens at {self._made / seconds:,.0f} a second"
        if share > self._share_at_start:
            left = seconds * (1 - share) / (share - self._share_at_start)
            line += f"; {share:.0%} done, {timedelta(seconds=round(left))} to go"
        self._show(line)

    def relay(self) -> None:
        """Shows the latest line of the process that has these cores."""
        if not self._is_announced:
            log.info(f"Waiting for other processes to prepare the tokens of {self.source.name}")
            self._is_announced = True
        if (line := (read_note(self.note) or {}).get("line")) != self._last:
            self._last = line
            log.info(line)

    def _show(self, line: str) -> None:
        self._last, self._shown_at, self._is_announced = line, time.monotonic(), True
        write_note(self.note, {"line": line})
        log.info(line)

    def _share(self) -> float:
        """Of the whole job: every process goes through the parts in the same order."""
        if isinstance(self.source, FileSource):
            before = [0, *accumulate(part.size for part in self.source.parts)]
            done = before[self._part] + self.source.parts[self._part].bytes_read
            return done / max(1, before[-1])
        if self.wanted == math.inf:
            return self._part / len(self.source.parts)
        return min(1.0, (self._tokens_before + self._tokens_of_part) / self.wanted)
