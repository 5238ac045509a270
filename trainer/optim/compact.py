"""AdamW with weights, gradients and moments all in bf16: 8 bytes a parameter in place of 16.

Most updates are smaller than bf16's last digit. Rounding up or down at random, in proportion,
keeps them on average. The random bits are a hash of the step, so a resumed run draws the same.
"""

import zlib
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ...parallel.sharded import ShardedModel
from .config import OptimizerConfig
from .elementwise import AdamW

_ELEMENTS_AT_ONCE = 2**24  # bounds eager mode's fp32 temporaries


class CompactAdamW(AdamW):
    def __init__(self, config: OptimizerConfig, model: ShardedModel, gates_on_device: bool) -> None:
        super().__init__(config, model, gates_on_device)
        self._kernel: Callable[..., None] = _update_in_place
        if compile := model.execution.compile:
            # One graph for each length of tensor.
            self._kernel = torch._dynamo.config.patch(recompile_limit=64)(compile(_update_in_place))

    def _update(self, gradients: Mapping[str, Tensor], lr: float, gate: dict[str, Tensor]) -> None:
        config, step = self.config, self.updates
        corrections = 1 - config.beta1**step, 1 - config.beta2**step
        for decay, names in self.decay_groups:
            rate = lr * torch.ones_like(step)
            scalars = torch.stack(
                [rate, 1 - rate * decay, *corrections, gate["grad_scale"], gate["found_inf"]]
            )
            for name in names:
                tensors = self.weights[name].local, gradients[name]
                tensors += self.means[name], self.squares[name]
                pieces = (tensor.view(-1).split(_ELEMENTS_AT_ONCE) for tensor in tensors)
                for index, piece in enumerate(zip(*pieces, strict=True)):
                    place = zlib.crc32(f"{name} {self.weights[name].offset} {index}".encode()) >> 1
                    seed = _mix(step.int()) ^ place
                    self._kernel(*piece, scalars, seed, config.beta1, config.beta2, config.eps)


def _update_in_place(
    weight: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    scalars: Tensor,
    seed: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
) -> None:
    lr, shrink, correction1, correction2, divisor, skip = scalars.unbind()
    grad = grad.float() / divisor
    new_mean = beta1 * mean.float() + (1 - beta1) * grad
    new_square = beta2 * square.float() + (1 - beta2) * grad * grad
    direction = new_mean / correction1 / ((new_square / correction2).sqrt() + eps)
    new_weight = weight.float() * shrink - lr * direction
    noise = _mix(torch.arange(len(weight), dtype=torch.int32, device=weight.device) ^ seed)
    for old, new in ((weight, new_weight), (mean, new_mean), (square, new_square)):
        old.copy_(torch.where(skip > 0, old, round_randomly(new, noise)))
        noise = _mix(noise)


def round_randomly(exact: Tensor, noise: Tensor) -> Tensor:
    """bf16 is the upper half of fp32, so noise added to the lower half carries into it or not."""
    bits = (exact.view(torch.int32) + (noise & 0xFFFF)) & ~0xFFFF
    return bits.view(torch.float32).bfloat16()


def _mix(bits: Tensor) -> Tensor:
    for _ in range(2):
        bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x45D9F3B
    return bits ^ ((bits >> 16) & 0xFFFF)
