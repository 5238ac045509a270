"""Books a launch's time to what it went on: start-up, steps, and the work between them."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..control.stop import STARTED

WARM_UP, TRAINING = "warm-up", "training"


class Meter:
    def __init__(self, synchronize: Callable[[], None], untimed_steps: int) -> None:
        self.synchronize, self.untimed_steps = synchronize, untimed_steps
        self.seconds: dict[str, float] = defaultdict(float)
        self.steps: Counter[str] = Counter()
        self._unbooked, self._since, self._reported = 0, STARTED, (0, 0.0)

    def start(self) -> None:
        self._book("start-up")

    def count_step(self) -> None:
        self._unbooked += 1
        if self._unbooked == self.untimed_steps - self.steps[WARM_UP]:
            self._book(WARM_UP)

    @contextmanager
    def paused(self, purpose: str) -> Iterator[None]:
        if self._unbooked:
            self._book(WARM_UP if self.steps[WARM_UP] < self.untimed_steps else TRAINING)
        yield
        self._book(purpose)

    def recent_steps_per_s(self) -> float:
        """Since the last call. Ask while paused."""
        before = self._reported
        self._reported = self.steps.total(), self.seconds[WARM_UP] + self.seconds[TRAINING]
        return (self._reported[0] - before[0]) / (self._reported[1] - before[1])

    def _book(self, purpose: str) -> None:
        self.synchronize()  # inside the timed region: queued work belongs to it
        now = time.monotonic()
        self.seconds[purpose] += now - self._since
        self.steps[purpose] += self._unbooked
        self._unbooked, self._since = 0, now
