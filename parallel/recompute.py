"""Trades compute for memory by running parts of each block again in the backward pass."""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from ..models.base import Model


def apply_recompute(model: Model, mode: str) -> None:
    for block in model.blocks():
        if mode == "full":
            _recompute(block)
        elif mode == "selective":
            for name in getattr(block, "recomputable", ("",)):
                _recompute(block.get_submodule(name))


def _recompute(module: nn.Module) -> None:
    # In place: a wrapper module would change the parameters' names.
    module.forward = partial(checkpoint, module.forward, use_reentrant=False)
