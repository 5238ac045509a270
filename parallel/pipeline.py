"""Pipeline parallelism: 1F1B, or interleaved 1F1B with several stages on each rank."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from ..models.base import Model
from .layout import balance_stages
from .mesh import Mesh


class Pipeline:
    def __init__(self, model: Model, mesh: Mesh, dtype: torch.dtype, reshard: bool) -> None:
        self.mesh, self.dtype, self.reshard = mesh, dtype, reshard
        self.width, self.shared = model.width, model.shared_by_end_stages()
        self.count = mesh.layout.pp * mesh.layout.stages_per_rank
        blocks = balance_stages(len(model.blocks()), self.count, model.head_cost())
        self.indices = range(mesh.group("pp").rank, self.count, mesh.layout.pp)
        self.stages = [model.stage(blocks[i], i == 0, i == self.count - 1) for i in self.indices]
        self._schedule: Any = None
        self._scheduled = 0  # micro-batches

    def run(self, micro_batches: Sequence[Mapping[str, Tensor]]) -> Tensor:
        """The summed loss on the last stage, 0 elsewhere. Backward too, unless under `no_grad`."""
        if len(micro_batches) != self._scheduled:
            self._schedule, self._scheduled = (
                self._build_schedule(micro_batches),
                len(micro_batches),
            )
        batch = {
            name: torch.cat([part[name] for part in micro_batches]) for name in micro_batches[0]
        }
        ids = [batch["inputs"]] if 0 in self.indices else []
        losses: list[Tensor] = []
        run = self._schedule.step if torch.is_grad_enabled() else self._schedule.eval
        run(*ids, target=batch["targets"], losses=losses, return_outputs=False, **batch)
        return sum((loss.detach() for loss in losses), torch.zeros((), device=self.mesh.device))

    def add_up_shared(self, gradients: Mapping[str, Tensor]) -> None:
        """The first and last stage each hold a tied embedding, and each has half its gradient."""
        group = self.mesh["pp"].get_group()
        peer = dist.get_global_rank(group, group.size() - 1 - group.rank())
        for name in self.shared:
            if name in gradients and gradients[name].numel():
                own, theirs = gradients[name], torch.empty_like(gradients[name])
                send = dist.P2POp(dist.isend, own, peer, group)
                receive = dist.P2POp(dist.irecv, theirs, peer, group)
                for work in dist.batch_isend_irecv([send, receive]):
                    work.wait()
                own.add_(theirs)

    def _build_schedule(self, micro_batches: Sequence[Mapping[str, Tensor]]) -> Any:
        mesh, ids = self.mesh, micro_batches[0]["inputs"]
        mesh.group("pp").sum(torch.zeros(1, device=mesh.device))  # NCCL connects all ranks at once
        # Stated shapes spare the stages a trial run and an exchange of pickles.
        tokens = ids.numel() // (mesh.layout.cp * mesh.layout.tp)
        hidden = torch.empty(
            tokens, self.width, dtype=self.dtype, device="meta", requires_grad=True
        )
        loss = torch.empty((), device="meta", requires_grad=True)
        stages: Any = [
            PipelineStage(
                _ReducingEachMicroBatch(stage) if self.reshard else stage,
                index,
                self.count,
                mesh.device,
                input_args=ids if index == 0 else hidden,
                output_args=loss if index == self.count - 1 else hidden,
                group=mesh["pp"].get_group(),
            )
            for index, stage in zip(self.indices, self.stages, strict=True)
        ]
        options = {"loss_fn": lambda loss, _targets: loss, "scale_grads": False}
        if len(stages) == 1:
            return Schedule1F1B(stages[0], len(micro_batches), **options)
        return ScheduleInterleaved1F1B(stages, len(micro_batches), **options)


class _ReducingEachMicroBatch(nn.Module):
    """Hides FSDP from the schedule, which would keep whole gradients until the step's end."""

    def __init__(self, stage: Model) -> None:
        super().__init__()
        self.stage = stage

    def forward(self, received: Tensor, **batch: Tensor) -> Tensor:
        return self.stage(received, **batch)
