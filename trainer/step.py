"""One optimizer step. It never waits for the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..parallel.mesh import Mesh
from ..parallel.sharded import MicroBatch, ShardedModel
from ..parallel.shards import Shard
from ..parallel.statistics import Fp8Ranges, find_statistics
from .backends.base import Backend
from .optim.choice import OPTIMIZERS
from .optim.compact import CompactAdamW
from .optim.config import OptimizerConfig
from .replay import Replay
from .setup import Setup

_CALIBRATION_PASSES = 8  # at most; each reaches past the layers that clipped in the last
_FEW_TENSORS = 16  # their update is mostly launches, and is quick to compile as one graph


@dataclass(frozen=True)
class Share:
    """What one rank runs of a global batch."""

    micro_batches: Sequence[MicroBatch]
    target_count: Tensor  # adds up, over all ranks, to the batch's

    def tensors(self) -> list[Tensor]:
        return [self.target_count, *(t for batch in self.micro_batches for t in batch.values())]

    def clone(self) -> "Share":
        batches = [{name: t.clone() for name, t in batch.items()} for batch in self.micro_batches]
        return Share(batches, self.target_count.clone())


class TrainStep:
    def __init__(self, setup: Setup, config: OptimizerConfig, backend: Backend, mesh: Mesh) -> None:
        self.mesh, self.clip = mesh, config.clip
        self.model = ShardedModel(setup.model, mesh, setup.execution)
        kind = CompactAdamW if config.compact else OPTIMIZERS[config.name]
        self.optimizer = kind(config, self.model, backend.gates_on_device)
        held = {name: w for name, w in self.model.trainable.items() if w.local.numel()}
        self._held = list(held)
        self.statistics = find_statistics(self.model)
        execution = setup.execution
        self._run = Replay(self._step, backend) if execution.replay else self._step
        # Resident weights are views of one tensor, which a graph cannot safely write to.
        is_plain = not (self.model.resident or config.compact)
        is_launch_bound = execution.replay and len(held) <= _FEW_TENSORS
        if execution.compiles_to_triton and is_launch_bound and is_plain:
            self._update = backend.compile(self._update)
        compile = execution.compile if execution.traced else None
        square = partial(_weighted_square, backend.norms)
        self._weighted_square = compile(square) if compile else square
        self._norm_weights = torch.tensor([1 / w.copies for w in held.values()], device=mesh.device)

    def __call__(self, share: Share, lr: float) -> Tensor:
        """Returns the mean loss and the gradient norm before clipping, still on the device."""
        return self._run(share, lr)

    def _step(self, share: Share, lr: float) -> Tensor:
        loss = self.model.forward_backward(share.micro_batches)
        result, skip = self._update(loss, share.target_count, self.model.take_gradients(), lr)
        for statistic in self.statistics:
            statistic.update(skip)
        return result

    @torch.no_grad()  # or, compiled, it would write one of its results over the wrong weight
    def _update(
        self, loss: Tensor, count: Tensor, gradients: dict[str, Tensor], lr: float
    ) -> tuple[Tensor, Tensor]:
        square = self._weighted_square([gradients[name] for name in self._held], self._norm_weights)
        # A step's only global reduction. Until here nothing has been divided by anything.
        loss, square, count = self.mesh.world.sum(torch.stack([loss, square, count])).unbind()
        count = count.clamp(min=1)
        result = torch.stack([loss, square.sqrt()]) / count
        divisor = count * (result[1] / self.clip).clamp(min=1) if self.clip else count
        skip = (~result.isfinite().all()).float()
        self.optimizer.step(gradients, lr, divisor, skip)
        return result, skip

    def calibrate(self, share: Share) -> None:
        """Before a run's first step, finds FP8's ranges. A pretrained model has far outliers."""
        for ranges in (part for part in self.statistics if isinstance(part, Fp8Ranges)):
            for _ in range(_CALIBRATION_PASSES):
                loss = self.model.forward_backward(share.micro_batches)
                self.model.take_gradients()
                clipped = ranges.calibrate()
                for statistic in self.statistics:
                    statistic.update(skip=torch.ones_like(loss))  # forgets the pass
                if not clipped:
                    break

    def evaluate(self, share: Share) -> Tensor:
        """The summed loss and the count of targets, over all ranks."""
        loss = self.model.evaluate(share.micro_batches)
        return self.mesh.world.sum(torch.stack([loss, share.target_count]))

    def state(self) -> dict[str, Shard]:
        """Everything that training changes, under names that no layout affects."""
        state = {f"model.{name}": shard for name, shard in self.model.trainable.items()}
        state |= {f"optimizer.{key}": shard for key, shard in self.optimizer.state.items()}
        return state | {key: row for part in self.statistics for key, row in part.state.items()}

    def metrics(self) -> dict[str, float]:
        return {key: value for part in self.statistics for key, value in part.metrics().items()}


def _weighted_square(norms: Callable, gradients: list[Tensor], weights: Tensor) -> Tensor:
    """This rank's part of the squared norm. A piece that n ranks hold has a weight of 1/n."""
    if not gradients:  # a pipeline stage that holds only a frozen head
        return weights.sum()
    return (torch.stack(norms(gradients)).square() * weights).sum()
