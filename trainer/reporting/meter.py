"""Times training steps, apart from what happens between them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Span:
    steps: int = 0
    seconds: float = 0.0

    @property
    def steps_per_s(self) -> float:
        return self.steps / self.seconds


class Meter:
    def __init__(self, synchronize: Callable[[], None], untimed_steps: int) -> None:
        self.synchronize, self.untimed_steps = synchronize, untimed_steps
        self.warmup, self.steady, self._recent = Span(), Span(), Span()
        self.pauses: dict[str, float] = {}
        self._steps, self._since = 0, time.perf_counter()

    def start(self) -> None:
        self.synchronize()
        self._since = time.perf_counter()

    def count_step(self) -> None:
        self._steps += 1
        if self.warmup.steps + self._steps == self.untimed_steps and not self.steady.steps:
            self._lap()

    def take_recent(self) -> Span:
        """The steps since the last call."""
        self._lap()
        recent, self._recent = self._recent, Span()
        return recent

    @contextmanager
    def paused(self, purpose: str) -> Iterator[None]:
        self._lap()
        started = time.perf_counter()
        yield
        self.start()
        self.pauses[purpose] = self.pauses.get(purpose, 0.0) + self._since - started

    def _lap(self) -> None:
        if not self._steps:
            return
        self.synchronize()  # inside the timed region: queued work belongs to these steps
        now = time.perf_counter()
        total = self.warmup if self.warmup.steps < self.untimed_steps else self.steady
        for span in (total, self._recent):
            span.steps += self._steps
            span.seconds += now - self._since
        self._steps, self._since = 0, now
