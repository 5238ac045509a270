"""AdamW and SGD, which need nothing from other ranks."""

from collections.abc import Container, Iterator, Mapping

import torch
from torch import Tensor

from ...parallel.sharded import ShardedModel
from .base import Optimizer, Scalars
from .config import OptimizerConfig

_WORTH_A_LAUNCH = 2**22  # elements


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
        self._compiled = (
            self._kernel(_adamw_in_place) if self.execution.compiles_to_triton else None
        )

    def _tensors(self, name: str, gradients: Mapping[str, Tensor]) -> list[Tensor]:
        tensors = self.weights[name].local, gradients[name], self.means[name], self.squares[name]
        return [tensor.view(-1) for tensor in tensors]

    def _update(self, gradients: Mapping[str, Tensor], lr: float, gate: dict[str, Tensor]) -> None:
        for decay, names in self.decay_groups:
            if self._compiled:  # a third quicker: torch's kernel also writes the gradients back
                scalars = self._scalars(lr, gate)
                least = 0 if torch.compiler.is_compiling() else _WORTH_A_LAUNCH
                for name in (name for name in names if gradients[name].numel() >= least):
                    self._compiled(self._tensors(name, gradients), scalars, self.config, decay)
                names = [name for name in names if gradients[name].numel() < least]
            if not names:
                continue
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


def adamw(
    tensors: list[Tensor], scalars: Scalars, config: OptimizerConfig, decay: float
) -> Iterator[tuple[Tensor, Tensor]]:
    """The weight and each moment, with its next value in fp32."""
    weight, grad, mean, square = (tensor.float() for tensor in tensors)
    lr, divisor, _, updates = scalars
    grad = grad * (1 / divisor)
    mean = config.beta1 * mean + (1 - config.beta1) * grad
    square = config.beta2 * square + (1 - config.beta2) * grad * grad
    size = (square * (1 / (1 - config.beta2**updates))).sqrt() + config.eps
    weight = weight * (1 - lr * decay) - lr / (1 - config.beta1**updates) * mean / size
    return zip((tensors[0], *tensors[2:]), (weight, mean, square), strict=True)


def _adamw_in_place(
    tensors: list[Tensor], scalars: Scalars, config: OptimizerConfig, decay: float
) -> None:
    for old, new in adamw(tensors, scalars, config, decay):
        old.copy_(torch.where(scalars.skip > 0, old, new))


class SGD(Optimizer):
    def _update(self, gradients: Mapping[str, Tensor], lr: float, gate: dict[str, Tensor]) -> None:
        for decay, names in self.decay_groups:
            weights = [self.weights[name].local for name in names]
            grads = [gradients[name] for name in names]
            if torch.compiler.is_compiling():
                rate, divisor, skip, _ = self._scalars(lr, gate)
                for weight, grad in zip(weights, grads, strict=True):
                    moved = weight * (1 - rate * decay) - rate / divisor * grad
                    weight.copy_(torch.where(skip > 0, weight, moved))
            elif gate:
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
