"""Trades compute for memory by running parts of each block again in the backward pass."""

import math
from functools import partial

from torch.utils.checkpoint import checkpoint

from ..models.base import Model
from .wrapping import wrap_forward

_LIGHTER = {"full": "selective", "selective": "none", "none": "none"}


def block_modes(blocks: int, mode: str, share: float) -> list[str]:
    """`share` of the blocks take `mode`, spread evenly so that each pipeline stage has some."""
    takes = (math.ceil((i + 1) * share) > math.ceil(i * share) for i in range(blocks))
    return [mode if takes_mode else _LIGHTER[mode] for takes_mode in takes]


def apply_recompute(model: Model, mode: str, share: float) -> None:
    again = partial(checkpoint, use_reentrant=False, preserve_rng_state=model.may_draw_randomly)
    blocks, whole = model.blocks(), ("",)
    for block, own_mode in zip(blocks, block_modes(len(blocks), mode, share), strict=True):
        parts = {"none": (), "selective": getattr(block, "recomputable", whole), "full": whole}
        for name in parts[own_mode]:
            wrap_forward(block.get_submodule(name), again)
