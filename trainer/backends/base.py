"""The questions that a backend answers. The defaults suit an accelerator."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ...common.errors import UserError
from ...models.kernels.choice import Kernels
from ...parallel.layout import Layout
from ..world import World

GIB = 2**30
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
    pins_memory = False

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

    def check_layout(self, layout: Layout) -> None:
        """Refuses a mesh that the hardware cannot form."""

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
            dist.init_process_group(self.process_group, timeout=COLLECTIVE_TIMEOUT)
            world.hosts = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)

    # These need a started device.

    def describe(self) -> str:
        raise NotImplementedError

    def peak_flops(self) -> float | None:
        """Dense bf16 FLOP/s of one rank, if the device is known."""
        return None

    def compile(self, function: Any) -> Any:
        return torch.compile(function, backend=self.compile_backend, fullgraph=True, dynamic=False)

    def synchronize(self) -> None:
        self.module.synchronize()

    def peak_memory_bytes(self) -> int:
        return self.module.max_memory_allocated()
