"""Trades compute for memory by running parts of each block again in the backward pass."""

import math
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from ..models.base import Model
from .wrapping import wrap_forward

_LIGHTER = {"full": "selective", "selective": "none", "none": "none"}


def block_modes(blocks: int, mode: str, share: float) -> list[str]:
    """`share` of the blocks take `mode`, spread evenly so that each pipeline stage has some."""
    takes = (math.ceil((i + 1) * share) > math.ceil(i * share) for i in range(blocks))
    return [mode if takes_mode else _LIGHTER[mode] for takes_mode in takes]


def apply_recompute(model: Model, mode: str, share: float, is_compiled: bool) -> None:
    again = partial(checkpoint, use_reentrant=False, preserve_rng_state=model.may_draw_randomly)
    if is_compiled and torch.__version__ < "2.13":  # which would save all of an autograd.Function
        again = partial(again, context_fn=never_save)
    blocks, whole = model.blocks(), ("forward",)
    for block, own_mode in zip(blocks, block_modes(len(blocks), mode, share), strict=True):
        parts = {"none": (), "selective": getattr(block, "recomputable", whole), "full": whole}
        for name in parts[own_mode]:
            wrap_forward(block, again, method=name)


def never_save() -> Any:
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_RECOMPUTE)
