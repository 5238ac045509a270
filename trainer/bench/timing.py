"""One way to time anything, so that Myelin and its peers are measured alike. Free of torch."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..world import World

Result = dict[str, Any]  # a row of `myelin bench --json`

_SETTLING_STEPS = 4  # after the first: allocators, lazy state and recorded graphs need a few


@dataclass(frozen=True)
class Timing:
    first_step_s: float  # includes any compilation
    steps_per_window: int
    windows_s: list[float]

    def rate(self, per_step: float) -> dict[str, float]:
        """Of something that each step does `per_step` of."""
        rates = [per_step * self.steps_per_window / seconds for seconds in self.windows_s]
        return {"median": statistics.median(rates), "min": min(rates), "max": max(rates)}

    def result(self, workload: str, description: str, **per_step: float) -> Result:
        rates = {name: self.rate(amount) for name, amount in per_step.items()}
        return {"workload": workload, "description": description, "rates": rates, **vars(self)}


@dataclass(frozen=True)
class Timer:
    windows: int
    seconds: float  # that a window should last
    synchronize: Callable[[], None]
    world: World

    def measure(self, run: Callable[[int], object]) -> Timing:
        """`run(n)` does n steps. All ranks call this together, and get the same answer."""
        first = self.elapsed(run, 1)
        self.elapsed(run, _SETTLING_STEPS)
        steps = 1
        while (took := self.elapsed(run, steps)) < self.seconds / 4:
            steps *= 3
        steps = math.ceil(steps * self.seconds / took)
        return Timing(first, steps, [self.elapsed(run, steps) for _ in range(self.windows)])

    def elapsed(self, run: Callable[[int], object], steps: int) -> float:
        """On the slowest rank, until its device has finished."""
        self.synchronize()
        self.world.gather(None)
        started = time.perf_counter()
        run(steps)
        self.synchronize()
        return max(self.world.gather(time.perf_counter() - started))


def repeated(step: Callable[[], object]) -> Callable[[int], None]:
    def run(steps: int) -> None:
        for _ in range(steps):
            step()

    return run
