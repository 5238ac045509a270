"""Counts what a run compiles, and names the cause of anything compiled after warm-up."""

import re
import time
from dataclasses import dataclass, field

from ..backends.base import Backend
from ..world import World
from .console import duration, log
from .records import Metrics


@dataclass
class Compiled:
    """What one rank has compiled so far."""

    graphs: int = 0  # a forward graph and its backward count as one
    cache_misses: int = 0
    fallbacks: set[str] = field(default_factory=set)
    seconds: float = 0.0
    causes: list[str] = field(default_factory=list)  # of the graphs since `since`


def compiled_so_far(backend: Backend, since: float = 0.0) -> Compiled:
    from torch._dynamo import utils

    # Each of a function's earlier graphs says which of its assumptions failed.
    unmet = {
        (code.co_filename, code.co_firstlineno): " / ".join(dict.fromkeys(map(_guard, failures)))
        for code, failures in utils.guard_failures.items()
    }
    utils.guard_failures.clear()
    causes = []
    for record in utils.get_compilation_metrics():
        if record.is_forward and (record.start_time_us or 0) / 1e6 >= since:
            file, line = record.co_filename or "", record.co_firstlineno or 0
            guards = unmet.get((file, line))
            why = f"whose graphs failed these guards: {guards}" if guards else "on its first call"
            causes.append(f"{record.co_name} ({file}:{line}), {why}")
    return Compiled(
        utils.counters["stats"]["unique_graphs"],
        backend.cache_misses(),
        set(backend.cpu_fallbacks()),
        utils.calculate_time_spent()["total_wall_time"],
        causes,
    )


def _guard(failure: str) -> str:
    """Without the graph's number before it and the source line after it."""
    return re.split(r"\s+#|\n", failure.lstrip("0123456789/: "))[0].strip()


def describe(compiled: Compiled) -> str:
    return (
        f"{compiled.graphs} graphs in {duration(compiled.seconds)}, {compiled.cache_misses} cache "
        f"misses, CPU fallbacks: {', '.join(sorted(compiled.fallbacks)) or 'none'}"
    )


class CompileWatch:
    """Adds `graphs`, `cache_misses` and `cpu_fallbacks` to the metrics: the most of any rank."""

    def __init__(self, backend: Backend, world: World) -> None:
        self.backend, self.world, self._seen, self._since = backend, world, Compiled(), 0.0

    def end_warm_up(self) -> None:
        log.info(f"Compiled {describe(self._look())}.")

    def probe(self) -> Metrics:
        before, now = self._seen, self._look()
        for cause in now.causes:
            log.warning(f"Compiled after warm-up: {cause}")
        if not now.causes and (misses := now.cache_misses - before.cache_misses):
            log.warning(f"Compiled after warm-up: {misses} eager operators that met a new shape.")
        if fallbacks := now.fallbacks - before.fallbacks:
            log.warning(f"Fell back to the CPU after warm-up: {', '.join(sorted(fallbacks))}")
        return {
            "graphs": now.graphs,
            "cache_misses": now.cache_misses,
            "cpu_fallbacks": len(now.fallbacks),
        }

    def _look(self) -> Compiled:
        ranks = self.world.gather(compiled_so_far(self.backend, self._since))
        self._since = time.time()
        self._seen = Compiled(
            max(rank.graphs for rank in ranks),
            max(rank.cache_misses for rank in ranks),
            set().union(*(rank.fallbacks for rank in ranks)),
            max(rank.seconds for rank in ranks),
            sorted({cause for rank in ranks for cause in rank.causes}),
        )
        return self._seen
