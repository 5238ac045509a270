"""Trades compute for memory by running parts of each block again in the backward pass."""

from functools import partial

from torch.utils.checkpoint import checkpoint

from ..models.base import Model
from .wrapping import wrap_forward


def apply_recompute(model: Model, mode: str) -> None:
    for block in model.blocks() if mode != "none" else []:
        whole_block = ("",)
        for name in whole_block if mode == "full" else getattr(block, "recomputable", whole_block):
            wrap_forward(block.get_submodule(name), partial(checkpoint, use_reentrant=False))
