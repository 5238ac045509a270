"""The `profile` setting: captures some steps of rank 0, and says where their time went."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..job import Job
from .console import log, show_table

# By the name of an operator or a kernel. The first match counts.
_KINDS = {
    "communication": r"nccl|gloo|c10d|all_?(reduce|gather|to_?all)|reduce_scatter|FSDP::",
    "attention": r"attention|flash|fmha|sdpa",
    "matmul": r"mm_?$|gemm|matmul|nvjet|cutlass",
    "optimizer": r"::_fused_|_foreach_|multi_tensor",
    "compiled graphs": r"compiled|^triton|^cpp_|neff",
    "copies": r"copy|memcpy|memset|::cat$",
    "other": r"",
}
_LONGEST = 5


class Profiler:
    def __init__(self, job: Job, runs: Sequence[range]) -> None:
        """`runs` are the steps that this launch will take."""
        self.backend, self.world, self.aside, config = job.backend, job.world, job.aside, job.config
        wanted = config.profiled_steps()
        overlaps = (range(max(r.start, wanted.start), min(r.stop, wanted.stop)) for r in runs)
        self.steps = next(filter(None, overlaps), range(0))
        if wanted and not self.steps:
            log.warning(f"profile={config.profile} names no step that is left to run.")
        self.folder = config.run_dir / "profile" / f"step-{self.steps.start}"
        self._capture: Any = None

    def before(self, step: int) -> None:
        if self.steps and step == self.steps[0]:
            with self.aside("profiling"):
                if self.world.is_main:
                    self.folder.mkdir(parents=True, exist_ok=True)
                    self._capture = self.backend.profiler(self.folder)
                    self._capture.start()
                self.world.gather(None)

    def after(self, step: int) -> None:
        if self.steps and step == self.steps[-1]:
            with self.aside("profiling"):  # which first waits for the device
                if self._capture:
                    self._capture.stop()
                    self._show(self._capture.key_averages())
                    self._capture = None
                self.world.gather(None)

    def _show(self, events: Any) -> None:
        clock, times = own_times(events)
        kinds: Counter[str] = Counter()
        for name, time in times.items():
            kinds[kind_of(name)] += time

        def share(microseconds: float) -> str:
            each_step = microseconds / 1000 / len(self.steps)
            return f"{microseconds / (times.total() or 1):6.1%}  {each_step:9,.1f} ms a step"

        log.info(f"Where {clock} time went on rank 0, in steps {self.steps[0]}-{self.steps[-1]}:")
        show_table({kind: share(time) for kind, time in kinds.most_common()})
        log.info("The longest:")
        show_table({name[:60]: share(time) for name, time in times.most_common(_LONGEST)})
        log.info(f"For more, {self.backend.profile_viewer.format(shlex.quote(str(self.folder)))}")


def kind_of(name: str) -> str:
    return next(kind for kind, pattern in _KINDS.items() if re.search(pattern, name, re.I))


def own_times(events: Any) -> tuple[str, Counter[str]]:
    """Which clock, and the microseconds on it by name, with nothing counted twice."""
    # A GPU's kernels are events of their own. Neuron adds its time to the host's operators.
    kernels = [e for e in events if e.device_type.name != "CPU" and not e.is_user_annotation]
    for chosen in (kernels, events):
        if on_device := +Counter({e.key: e.self_device_time_total for e in chosen}):
            return "the device's", on_device
    return "the host's", +Counter({e.key: e.self_cpu_time_total for e in events})
