"""One `DeviceMesh` for the whole job, and this rank's place in it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
import torch.distributed as dist

from .collectives import Group
from .layout import Layout

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Mesh:
    """Axes `pp`, `replicate`, `fsdp` and `tp`.

    `fsdp` can also be seen as `shard` x `cp` and, by a mixture's experts, as `expert_fsdp` x `ep`.
    A single process has no process group and no `DeviceMesh`.
    """

    def __init__(
        self,
        layout: Layout,
        device: torch.device,
        order: Sequence[int] | None = None,
        renames_groups: bool = False,
    ) -> None:
        """`order` lists the rank at each place of the mesh, where that is not 0, 1, 2..."""
        self.layout, self.device, self.renames_groups = layout, device, renames_groups
        self.sizes = layout.degrees | {"fsdp": layout.fsdp_ranks, "ep": layout.ep}
        self.sizes["expert_fsdp"] = layout.fsdp_ranks // layout.ep
        self.world = Group()
        self.group = cache(self._group)
        if layout.ranks == 1:
            return
        from torch.distributed.device_mesh import DeviceMesh

        axes = ("pp", "replicate", "fsdp", "tp")
        shape = tuple(self.sizes[axis] for axis in axes)
        ranks = np.reshape(order or range(layout.ranks), shape).tolist()
        with _groups_in_mesh_order() if order else nullcontext():
            self._views = [DeviceMesh(device.type, ranks, mesh_dim_names=axes)]
            if layout.cp > 1:
                self._views.append(self._split_fsdp("shard", "cp"))
            if layout.ep > 1:
                self._views.append(self._split_fsdp("expert_fsdp", "ep"))
        world: dist.ProcessGroup = dist.group.WORLD  # pyright: ignore[reportAssignmentType]
        self.world = Group(world.group_name, layout.ranks, dist.get_rank())

    def __getitem__(self, axes: str | tuple[str, ...]) -> "DeviceMesh":
        wanted = {axes} if isinstance(axes, str) else set(axes)
        return next(view for view in self._views if wanted <= set(view.mesh_dim_names or ()))[axes]

    def _split_fsdp(self, *axes: str) -> "DeviceMesh":
        return self._views[0]._unflatten("fsdp", tuple(self.sizes[axis] for axis in axes), axes)

    def _group(self, axis: str) -> Group:
        if self.sizes[axis] == 1:
            return Group()
        mesh = self[axis]
        name = mesh.get_group().group_name
        if self.renames_groups:  # torch numbers them, and so gives each rank other graphs
            name, registry = f"{axis} of {self.layout}", cast(Any, dist.distributed_c10d)
            registry._unregister_process_group(name)  # an earlier mesh's
            registry._register_process_group(name, mesh.get_group())
        return Group(name, mesh.size(), mesh.get_local_rank())

    @property
    def data_rank(self) -> int:
        """Which share of each batch this rank reads."""
        shard_rank = self.group("fsdp").rank // self.layout.cp
        return self.group("replicate").rank * self.layout.shard + shard_rank

    @property
    def leads_its_share(self) -> bool:
        """True on one of the ranks that read the same share."""
        return not any(self.group(axis).rank for axis in ("pp", "cp", "tp"))


@contextmanager
def _groups_in_mesh_order() -> Iterator[None]:
    """`DeviceMesh` sorts each group, which would gather shards in the wrong order.

    Groups made by hand would serve, but Neuron's compiler sees only those that a mesh made.
    """
    module: Any = dist.device_mesh
    sorting = module.new_group
    module.new_group = partial(sorting, sort_ranks=False)
    try:
        yield
    finally:
        module.new_group = sorting
