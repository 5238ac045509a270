"""A quick estimate of one rank's peak memory, for choosing settings before anything is built."""

import math
from dataclasses import astuple, dataclass

from torch import nn

from ..models.base import Model
from ..parallel.layout import Layout
from ..parallel.sharded import Execution


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    state: float  # master weights, gradients and optimizer moments
    gathered: float  # working copies of weights and of their gradients
    activations: float
    logits: float

    @property
    def total(self) -> float:
        return sum(astuple(self))


def estimate_memory(
    model: Model, layout: Layout, execution: Execution, tokens: int, moments: int, chunk: int
) -> Memory:
    """`tokens` are those of one micro-batch; `chunk` is the most logits that the loss holds."""
    size = execution.dtype.itemsize
    whole, trainable = (_count(model, only) / layout.tp / layout.pp for only in (False, True))
    state = 4 * (whole + trainable * (1 + moments)) / layout.fsdp_ranks

    blocks = model.blocks()
    largest = max((_count(part) for part in [*blocks, *model.ends()]), default=0) / layout.tp
    gathered = largest * (size + 4)  # one part's gradient, on its way to fp32
    if layout.fsdp_ranks == 1:
        gathered += whole * size if size < 4 or layout.replicate > 1 else 0
    elif execution.reshard:
        outside_blocks = (_count(model) - sum(map(_count, blocks))) / layout.tp
        gathered += (2 * largest + outside_blocks) * size
    else:
        gathered += whole * size + trainable * 4

    per_token = model.activations()
    split_tokens = tokens / layout.cp / layout.tp
    everything = per_token.other + per_token.recomputable + per_token.gathered * (layout.tp - 1)
    kept = {
        "none": everything,
        "selective": everything - per_token.recomputable,
        "full": per_token.block_input,
    }[execution.recompute]
    # A pipeline's first rank holds 1/pp of the blocks for pp micro-batches.
    activations = (len(blocks) * kept + 2 * everything) * split_tokens * size

    logits = min(math.ceil(split_tokens * (model.vocab_size or 0)), chunk) * 12
    return Memory(state, gathered, activations, logits)


def _count(module: nn.Module, only_trainable: bool = False) -> int:
    return sum(p.numel() for p in module.parameters() if p.requires_grad or not only_trainable)
