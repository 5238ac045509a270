"""The questions that a backend answers. The defaults suit an accelerator."""

from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...common.errors import UserError
from ...models.kernels.choice import Kernels
from ...parallel.layout import Layout
from ..world import World

if TYPE_CHECKING:
    from ..setup import Setup
    from .neuron_tools import Monitor

# A rank may compile for this long while the others wait in a collective.
COLLECTIVE_TIMEOUT = timedelta(hours=1)


class Backend:
    name: str
    process_group: str
    compile_backend = "inductor"
    compiles_by_default = True
    default_precision = "bf16"
    kernels = Kernels()
    micro_batch_tokens = 16384  # enough to keep the device busy
    gates_on_device = True  # fused optimizers honour `grad_scale` and `found_inf`
    comfortable_share = 0.8  # of memory; the rest is for fragments, buffers and the runtime
    pins_memory = False
    has_triton = False
    keeps_weights_resident = False  # it runs the custom operator that this needs
    options: tuple[str, ...] = ()
    compiles_each_op = False  # even in eager mode
    profile_viewer = "open {}/trace.json at https://ui.perfetto.dev"

    @property
    def module(self) -> Any:
        return torch.get_device_module(self.name)

    # These may be asked before `start`, and must not start the device's runtime.

    def device_count(self) -> int:
        return self.module.device_count()

    def memory_bytes(self, world: World) -> int:
        """What one rank can use."""
        raise NotImplementedError

    def default_tp(self, parameters: int) -> int:
        return 1

    def supports(self, option: str) -> bool:
        """Whether it can run an opt-in setting, such as `precision=fp8`."""
        return option in self.options

    def check_layout(self, layout: Layout) -> None:
        """Refuses a mesh that the hardware cannot form."""

    def layout_warning(self, layout: Layout) -> str | None:
        """Why a mesh that is not refused may yet fail."""
        return None

    def rank_order(self, layout: Layout) -> list[int] | None:
        """The rank at each place of the mesh, if the links need other than 0, 1, 2..."""
        return None

    def check_world(self, world: World) -> None:
        if world.local_size > self.device_count():
            raise UserError(
                f"This node has {self.device_count()} {self.name} devices for {world.local_size} "
                "ranks. Lower --nproc-per-node or cluster.ranks_per_node, or use device=cpu."
            )

    def start(self, world: World) -> torch.device:
        """Joins the other ranks and returns this rank's device."""
        self.module.set_device(world.local_rank)
        self.join(world)
        return torch.device(self.name, world.local_rank)

    def join(self, world: World) -> None:
        if world.size > 1:
            # As defaults, since `DeviceMesh` takes no timeout for the groups that it makes.
            defaults: Any = dist.distributed_c10d
            defaults.default_pg_timeout = defaults.default_pg_nccl_timeout = COLLECTIVE_TIMEOUT
            dist.init_process_group(self.process_group)
            world.hosts = dist.new_group(backend="gloo")

    # These need a started device.

    def prepare(
        self, setup: "Setup", isolates_documents: bool, world: World, device: torch.device
    ) -> None:
        """Tries the device's kernels on this run's shapes, before the model is split."""

    def describe(self) -> str:
        raise NotImplementedError

    def peak_flops(self) -> float | None:
        """Dense bf16 FLOP/s of one rank, if the device is known."""
        return None

    def compile(self, function: Any) -> Any:
        return torch.compile(function, backend=self.compile_backend, fullgraph=True, dynamic=False)

    def rehearse(self, step: Callable[[], Tensor]) -> Tensor:
        """Runs a step under the conditions in which it will be recorded."""
        return step()

    def record(self, step: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Without running `step`: a function that replays it, and the tensor that it fills."""
        raise NotImplementedError

    @staticmethod
    def norms(tensors: list[Tensor]) -> list[Tensor]:
        return list(torch._foreach_norm(tensors, dtype=torch.float32))

    def synchronize(self) -> None:
        self.module.synchronize()

    def peak_memory_bytes(self) -> int:
        return self.module.max_memory_allocated()

    def cache_misses(self) -> int:
        """The graphs so far that the compile cache did not hold."""
        from torch._dynamo.utils import counters

        return sum(counters["inductor"][f"fxgraph_cache_{kind}"] for kind in ("miss", "bypass"))

    def cpu_fallbacks(self) -> list[str]:
        """The operators so far that the device left to the host."""
        return []

    def monitor(self) -> "Monitor | None":
        """Starts following this node's utilisation and error counters."""
        return None

    def profiler(self, folder: Path) -> torch.profiler.profile:
        activities = torch.profiler.ProfilerActivity
        return torch.profiler.profile(
            activities={activities.CPU, getattr(activities, self.name.upper())},
            on_trace_ready=lambda done: done.export_chrome_trace(str(folder / "trace.json")),
        )
