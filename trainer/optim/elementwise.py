"""AdamW and SGD, which need nothing from other ranks."""

from collections.abc import Container, Mapping

import torch
from torch import Tensor

from ...parallel.sharded import ShardedModel
from .base import Optimizer
from .config import OptimizerConfig


class AdamW(Optimizer):
    moments = 2

    def __init__(
        self,
        config: OptimizerConfig,
        model: ShardedModel,
        gates_on_device: bool,
        leaving_out: Container[str] = (),
    ) -> None:
        super().__init__(config, model, gates_on_device, leaving_out)
        self.means = {name: self._add_moment("exp_avg", name) for name in self.names}
        self.squares = {name: self._add_moment("exp_avg_sq", name) for name in self.names}

    def _update(self, gradients: Mapping[str, Tensor], lr: float, gate: dict[str, Tensor]) -> None:
        for decay, names in self.decay_groups:
            torch._fused_adamw_(
                [self.weights[name].local for name in names],
                [gradients[name] for name in names],
                [self.means[name] for name in names],
                [self.squares[name] for name in names],
                [],
                [self.updates] * len(names),
                lr=lr,
                beta1=self.config.beta1,
                beta2=self.config.beta2,
                weight_decay=decay,
                eps=self.config.eps,
                amsgrad=False,
                maximize=False,
                **gate,
            )


class SGD(Optimizer):
    def _update(self, gradients: Mapping[str, Tensor], lr: float, gate: dict[str, Tensor]) -> None:
        for decay, names in self.decay_groups:
            weights = [self.weights[name].local for name in names]
            grads = [gradients[name] for name in names]
            if gate:
                torch._fused_sgd_(
                    weights,
                    grads,
                    [],
                    weight_decay=decay,
                    momentum=0.0,
                    lr=lr,
                    dampening=0.0,
                    nesterov=False,
                    maximize=False,
                    is_first_step=False,
                    **gate,
                )
            else:  # Neuron has foreach arithmetic, but no fused SGD
                torch._foreach_mul_(weights, 1 - lr * decay)
                torch._foreach_add_(weights, grads, alpha=-lr)
