"""Requests to stop, and the ranks' agreement on the step at which they do."""

import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from ..world import World

STOP = "stop"  # in the run folder
STOP_FILE = "MYELIN_STOP_FILE"  # a batch script's own, which may be there before the ranks start
TIME_LIMIT, SAVE_FAILED = "train.max_minutes", "a save failed"

_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
# Where ranks differ, the later one counts. 0 is no request.
_REASONS = (
    "",
    "launcher gone",
    TIME_LIMIT,
    STOP_FILE,
    *(number.name for number in _SIGNALS),
    "stop file",
    SAVE_FAILED,
)
_POLL_SECONDS = 1
_STARTED = time.monotonic()  # this module is imported before torch is
_LAUNCHER = os.getppid() if "TORCHELASTIC_ERROR_FILE" in os.environ else None


class Signals:
    """Notes the signals that ask for a stop. A second Ctrl-C raises `KeyboardInterrupt`."""

    def __init__(self) -> None:
        self.received = ""
        self._handlers: dict[int, Any] = {}
        self._interrupted_at: float | None = None

    def listen(self, notify: Callable[[int], None]) -> None:
        def receive(number: int, _frame: object) -> None:
            if number == signal.SIGINT:
                if self._interrupted_at is None:
                    self._interrupted_at = time.monotonic()
                elif time.monotonic() > self._interrupted_at + 1:
                    raise KeyboardInterrupt
                else:  # one key press can come from both the terminal and the launcher
                    return
            self.received = signal.Signals(number).name
            notify(number)

        for number in _SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                self._handlers[number] = signal.signal(number, receive)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)


class Stop:
    def __init__(
        self, run_dir: Path, minutes: float | None, signals: Signals, world: World
    ) -> None:
        self._signals, self._world = signals, world
        files = {"stop file": run_dir / STOP, STOP_FILE: os.environ.get(STOP_FILE)}
        self._files = {why: Path(file) for why, file in files.items() if file and world.is_main}
        self._deadline = _STARTED + 60 * (math.inf if minutes is None else minutes)
        self._next_poll, self._polled = 0.0, ""
        self._vote: Any = None
        signals.listen(self._acknowledge)

    def agree(self, save_failed: bool) -> str:
        """Why to stop now, or "". Every rank asks after every step, and gets the same answer.

        Votes travel over gloo during the next step, so asking waits for no device and no rank.
        """
        own = SAVE_FAILED if save_failed else self._signals.received or self._poll()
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

    def _poll(self) -> str:
        now = time.monotonic()
        if now >= self._deadline:
            return TIME_LIMIT
        if now >= self._next_poll and not self._polled:
            self._next_poll = now + _POLL_SECONDS
            self._polled = next((why for why, file in self._files.items() if file.exists()), "")
            # Orphans would hold the devices and the run folder. torchrun dies of SIGUSR1, too.
            if _LAUNCHER and os.getppid() != _LAUNCHER:
                self._polled = "launcher gone"
        return self._polled

    def _acknowledge(self, number: int) -> None:
        if number == signal.SIGINT and self._world.is_main:
            with suppress(OSError):  # not `print`, which the signal may have interrupted
                os.write(2, b"\nStopping after this step. Ctrl-C again quits without saving.\n")
