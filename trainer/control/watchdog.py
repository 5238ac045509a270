"""Ends a job whose ranks have stopped making steps, and names the rank that holds it up.

Ranks exchange nothing while all is well. Once stalled, each writes its stack to `logs/hang/`:
the culprit is a rank that writes nothing, or that is not waiting for the others.
"""

import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ...common.files import write_atomically
from ..world import World
from .exits import exit_now

STACKS = "logs/hang"
_TICK_SECONDS = 0.5
_ROLL_CALL_SECONDS = 5
_SLOW_FACTOR = 5
_COMPILING_STEPS = 2
_PATIENCE = 10  # by default 50 minutes: sooner than the collectives' timeout, which names no rank
# An innermost frame that waits for other ranks, or for a device that does.
_WAITING = re.compile(
    r"torch/distributed/|torch/_ops|_engine_run_backward|collectives\.py|in agree|in synchronize"
)


class Watchdog:
    def __init__(
        self, run_dir: Path, seconds: float, world: World, record: Callable[[str], None]
    ) -> None:
        self._folder, self._seconds = run_dir / STACKS, seconds
        self._world, self._record = world, record
        self._beats, self._steps, self._patient = 0, 0, False

    def beat(self, steps: int = 1) -> None:
        """Call after each step, and with 0 after other work that takes no longer."""
        self._beats += 1
        self._steps += steps

    @contextmanager
    def patient(self) -> Iterator[None]:
        """For work that may take far longer than a step, as the first steps may."""
        self._patient = True
        yield
        self._patient = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()
        if self._world.size > 1 and self._seconds:
            threading.Thread(target=self._watch, args=(done,), name="watchdog", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _watch(self, done: threading.Event) -> None:
        # Ticks are counted, not read off a clock: time that the whole job is suspended is no hang.
        beats, patient, quiet, slowest = 0, False, 0.0, 0.0
        while not done.wait(_TICK_SECONDS):
            quiet += _TICK_SECONDS
            if (self._beats, self._patient) != (beats, patient):
                if beats and not patient:  # the first step compiles
                    slowest = max(slowest, quiet)
                beats, patient, quiet = self._beats, self._patient, 0
            limit = max(self._seconds, _SLOW_FACTOR * slowest)
            patience = _PATIENCE if patient or self._steps < _COMPILING_STEPS else 1
            if quiet >= limit * patience or (quiet >= limit / 2 and self._folder.exists()):
                try:
                    self._call_the_roll(quiet)
                finally:
                    exit_now(1)

    def _call_the_roll(self, quiet: float) -> None:
        main = sys._current_frames()[threading.main_thread().ident or 0]
        self._folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self._stack_file(self._world.rank), "".join(traceback.format_stack(main)))
        time.sleep(_ROLL_CALL_SECONDS)
        if any(self._stack_file(rank).exists() for rank in range(self._world.rank)):
            time.sleep(_ROLL_CALL_SECONDS)  # the lowest rank that answered reports
            return
        files = map(self._stack_file, range(self._world.size))
        stacks = [file.read_text(encoding="utf-8") if file.exists() else None for file in files]
        message = (
            f"No step for {quiet:.0f} s: {_blame(stacks)}. Each rank's stack is in {self._folder}. "
            "The same command resumes the run; if it was only slow, raise run.hang_seconds."
        )
        with suppress(OSError):
            self._record(message)
        print(f"myelin: {message}", file=sys.stderr)

    def _stack_file(self, rank: int) -> Path:
        return self._folder / f"rank-{rank}.txt"


def _blame(stacks: Sequence[str | None]) -> str:
    if silent := [rank for rank, stack in enumerate(stacks) if stack is None]:
        return f"no answer from {_name(silent)}"
    ranks_at: dict[str, list[int]] = {}
    for rank, stack in enumerate(stacks):
        ranks_at.setdefault(re.findall(r'File ".*', stack or "")[-1], []).append(rank)
    # Failing a rank that is plainly busy with something else, the odd ones out are the best guess.
    place = min(ranks_at, key=lambda place: (bool(_WAITING.search(place)), len(ranks_at[place])))
    return f"{_name(ranks_at[place])} hung at {place}"


def _name(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - 16} more" if len(ranks) > 16 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:16]))}{more}"
