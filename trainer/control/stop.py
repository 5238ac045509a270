"""Requests to stop, and the ranks' agreement on the step at which they do."""

import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..world import World
from .exits import ERROR_FILE

STOP = "stop"  # in the run folder
STOP_FILE = "MYELIN_STOP_FILE"  # a batch script's own, which may be there before the ranks start
TIME_LIMIT = "train.max_minutes"

_ORPHANED, _TOUCHED, _SAVE_FAILED = "launcher gone", "stop file", "a save failed"
_SIGNALS = ("SIGHUP", "SIGUSR1", "SIGTERM", "SIGINT")
# Where ranks differ, the later one counts.
_REASONS = ("", _ORPHANED, TIME_LIMIT, STOP_FILE, *_SIGNALS, _TOUCHED, _SAVE_FAILED)
_POLL_SECONDS = 1
STARTED = time.monotonic()  # this module is imported before torch is
_LAUNCHER = os.getppid() if ERROR_FILE in os.environ else None


@contextmanager
def stop_signals(notify: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Passes on the signals that ask for a stop. A second Ctrl-C raises `KeyboardInterrupt`."""
    presses = []

    def receive(number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            presses.append(time.monotonic())
            if presses[-1] > presses[0] + 1:
                raise KeyboardInterrupt
            if presses[1:]:  # one key press can come from both the terminal and the launcher
                return
        notify(signal.Signals(number))

    is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [signal.Signals[name] for name in _SIGNALS if not (is_nohup and name == "SIGHUP")]
    before = {number: signal.signal(number, receive) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Stop:
    def __init__(self, run_dir: Path, minutes: float | None, world: World) -> None:
        files = {_TOUCHED: run_dir / STOP, STOP_FILE: os.environ.get(STOP_FILE)}
        self._files = {why: Path(file) for why, file in files.items() if file and world.is_main}
        self._deadline = STARTED + 60 * (math.inf if minutes is None else minutes)
        self._world, self._next_poll, self._signal, self._polled = world, 0.0, "", ""
        self._vote: Any = None

    def on_signal(self, number: signal.Signals) -> None:
        self._signal = number.name
        if number == signal.SIGINT and self._world.is_main:
            with suppress(OSError):  # not `print`, which the signal may have interrupted
                os.write(2, b"\nStopping after this step. Ctrl-C again quits without saving.\n")

    def agree(self, save_failed: bool) -> str:
        """Why to stop now, or "". Every rank asks after every step, and gets the same answer.

        Votes travel over gloo during the next step, so asking waits for no device and no rank.
        """
        if not self._polled and (now := time.monotonic()) >= self._next_poll:
            self._next_poll, self._polled = now + _POLL_SECONDS, self._poll(now)
        own = _SAVE_FAILED if save_failed else self._signal or self._polled
        if self._world.size == 1:
            return own
        import torch
        import torch.distributed as dist

        if self._vote:
            work, ballot = self._vote
            work.wait()
            if agreed := _REASONS[int(ballot)]:
                return agreed
        ballot = torch.tensor(_REASONS.index(own))
        work = dist.all_reduce(ballot, dist.ReduceOp.MAX, self._world.hosts, async_op=True)
        self._vote = work, ballot
        return ""

    def _poll(self, now: float) -> str:
        if now >= self._deadline:
            return TIME_LIMIT
        # Orphans would hold the devices and the run folder. torchrun dies of SIGUSR1, too.
        if _LAUNCHER and os.getppid() != _LAUNCHER:
            return _ORPHANED
        return next((why for why, file in self._files.items() if file.exists()), "")
