"""One optimizer step. It never waits for the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..parallel.expert_load import ExpertLoad
from ..parallel.mesh import Mesh
from ..parallel.sharded import MicroBatch, ShardedModel
from ..parallel.shards import Shard
from .backends.base import Backend
from .optim.choice import OPTIMIZERS
from .optim.config import OptimizerConfig
from .setup import Setup


@dataclass(frozen=True)
class Share:
    """What one rank runs of a global batch."""

    micro_batches: Sequence[MicroBatch]
    target_count: Tensor  # adds up, over all ranks, to the batch's


class TrainStep:
    def __init__(self, setup: Setup, config: OptimizerConfig, backend: Backend, mesh: Mesh) -> None:
        self.mesh, self.clip = mesh, config.clip
        self.model = ShardedModel(setup.model, mesh, setup.execution)
        self.optimizer = OPTIMIZERS[config.name](config, self.model, backend.gates_on_device)
        held = {name: w for name, w in self.model.trainable.items() if w.local.numel()}
        self._held = list(held)
        self.expert_load = ExpertLoad.of(setup.model, mesh)
        compile = setup.execution.compile if setup.execution.traced else None
        self._weighted_square = compile(_weighted_square) if compile else _weighted_square
        self._norm_weights = torch.tensor([1 / w.copies for w in held.values()], device=mesh.device)

    def __call__(self, share: Share, lr: float) -> Tensor:
        """Returns the mean loss and the gradient norm before clipping, still on the device."""
        loss = self.model.forward_backward(share.micro_batches)
        gradients = self.model.take_gradients()
        square = self._weighted_square([gradients[name] for name in self._held], self._norm_weights)
        # A step's only global reduction. Until here nothing has been divided by anything.
        totals = self.mesh.world.sum(torch.stack([loss, square, share.target_count]))
        loss, square, count = totals.unbind()
        count = count.clamp(min=1)
        result = torch.stack([loss, square.sqrt()]) / count
        divisor = count * (result[1] / self.clip).clamp(min=1) if self.clip else count
        skip = (~result.isfinite().all()).float()
        self.optimizer.step(gradients, lr, divisor, skip)
        if self.expert_load:
            self.expert_load.update(skip)
        return result

    def evaluate(self, share: Share) -> Tensor:
        """The summed loss and the count of targets, over all ranks."""
        loss = self.model.evaluate(share.micro_batches)
        return self.mesh.world.sum(torch.stack([loss, share.target_count]))

    def state(self) -> dict[str, Shard]:
        """Everything that training changes, under names that no layout affects."""
        state = {f"model.{name}": shard for name, shard in self.model.trainable.items()}
        state |= {f"optimizer.{key}": shard for key, shard in self.optimizer.state.items()}
        return state | (self.expert_load.state if self.expert_load else {})

    def metrics(self) -> dict[str, float]:
        return self.expert_load.metrics() if self.expert_load else {}


def _weighted_square(gradients: list[Tensor], weights: Tensor) -> Tensor:
    """This rank's part of the squared norm. A piece that n ranks hold has a weight of 1/n."""
    return (torch.stack(torch._foreach_norm(gradients)).square() * weights).sum()
