"""What every optimizer shares.

These call torch's fused kernels, or compiled ones, on local shards. `torch.optim` would dispatch
through DTensor, has no way to skip a step on Neuron, and imports the compiler, which doubles
start-up time.
"""

from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...parallel.sharded import ShardedModel
from ...parallel.shards import Shard
from .config import OptimizerConfig


class Scalars(NamedTuple):
    """A compiled update takes these as tensors, so that one graph serves every step."""

    lr: Tensor
    divisor: Tensor
    skip: Tensor
    updates: Tensor


class Optimizer:
    moments = 0  # fp32 tensors kept per weight, for estimating memory

    def __init__(
        self,
        config: OptimizerConfig,
        model: ShardedModel,
        gates_on_device: bool,
        leaving_out: Container[str] = (),
    ) -> None:
        self.config, self.weights = config, model.trainable
        self.gates_on_device, self.execution = gates_on_device, model.execution
        self.updates = torch.zeros((), device=model.mesh.device)
        self.state: dict[str, Shard] = {
            "updates": Shard.whole(self.updates, model.mesh.layout.ranks)
        }
        self.names = [name for name in self.weights if name not in leaving_out]
        held = {name: self.weights[name] for name in self.names if self.weights[name].local.numel()}
        groups = [
            (config.weight_decay, [name for name, w in held.items() if len(w.shape) > 1]),
            (0.0, [name for name, w in held.items() if len(w.shape) <= 1]),
        ]
        self.decay_groups = [(decay, names) for decay, names in groups if names]

    def step(
        self, gradients: Mapping[str, Tensor], lr: float, divisor: Tensor, skip: Tensor
    ) -> None:
        """Applies `gradients / divisor`, or changes nothing at all if `skip` is 1."""
        if self.gates_on_device:
            self.updates += 1 - skip
            self._update(gradients, lr, {"grad_scale": divisor, "found_inf": skip})
        elif not skip.item():
            self.updates += 1
            if held := [grad for grad in gradients.values() if grad.numel()]:
                torch._foreach_div_(held, divisor)
            self._update(gradients, lr, {})

    def _update(self, gradients: Mapping[str, Tensor], lr: float, gate: dict[str, Tensor]) -> None:
        """`gate` holds the fused kernels' arguments for dividing and skipping, if still to do."""
        raise NotImplementedError

    def _scalars(self, lr: float, gate: dict[str, Tensor]) -> Scalars:
        rate = lr if isinstance(lr, Tensor) else torch.full_like(self.updates, lr)
        return Scalars(rate, gate["grad_scale"], gate["found_inf"], self.updates)

    def _kernel(self, function: Callable[..., None]) -> Callable[..., None]:
        """`function`, compiled if the step is: one graph for each length of tensor."""
        if not self.execution.compile:
            return function
        compiled = torch._dynamo.config.patch(recompile_limit=64)(self.execution.compile(function))
        return lambda *given: (function if torch.compiler.is_compiling() else compiled)(*given)

    def _add_moment(self, kind: str, name: str) -> Tensor:
        weight = self.weights[name]
        moment = torch.zeros_like(weight.local)
        self.state[f"{kind}.{name}"] = weight.holding(moment)
        return moment
