"""AdamW with weights, gradients and moments all in bf16: 8 bytes a parameter in place of 16.

Most updates are smaller than bf16's last digit. Rounding up or down at random, in proportion,
keeps them on average. The random bits are a hash of the step, so a resumed run draws the same.
"""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from ...models.kernels.rounding import round_randomly
from ...parallel.sharded import ShardedModel
from .base import Scalars
from .config import OptimizerConfig
from .elementwise import AdamW, adamw

_ELEMENTS_AT_ONCE = 2**26  # bounds eager mode's fp32 temporaries


class CompactAdamW(AdamW):
    def __init__(self, config: OptimizerConfig, model: ShardedModel, gates_on_device: bool) -> None:
        super().__init__(config, model, gates_on_device)
        self._rounding = self._kernel(_update_in_place)

    def _update(self, gradients: Mapping[str, Tensor], lr: float, gate: dict[str, Tensor]) -> None:
        scalars, of_step = self._scalars(lr, gate), _mix(self.updates.int())
        for decay, names in self.decay_groups:
            for name in names:
                pieces = (
                    whole.split(_ELEMENTS_AT_ONCE) for whole in self._tensors(name, gradients)
                )
                for index, piece in enumerate(zip(*pieces, strict=True)):
                    seed = of_step ^ _place(name, self.weights[name].offset, index)
                    self._rounding(list(piece), scalars, self.config, decay, seed)


def _place(*where: object) -> int:
    return zlib.crc32(repr(where).encode()) >> 1


def _update_in_place(
    tensors: list[Tensor], scalars: Scalars, config: OptimizerConfig, decay: float, seed: Tensor
) -> None:
    noise = torch.arange(len(tensors[0]), dtype=torch.int32, device=seed.device) ^ seed
    for old, new in adamw(tensors, scalars, config, decay):
        noise = _mix(noise)
        rounded = round_randomly(new, noise, torch.bfloat16).bfloat16()
        old.copy_(torch.where(scalars.skip > 0, old, rounded))


def _mix(bits: Tensor) -> Tensor:
    for _ in range(2):
        bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x45D9F3B
    return bits ^ ((bits >> 16) & 0xFFFF)
