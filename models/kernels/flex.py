"""Attention that skips the blocks which isolated documents mask out."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from .attention import cudnn_attention

_BLOCK, _SMALLEST_HEAD = 128, 16


def document_attention(query: Tensor, key: Tensor, value: Tensor, starts: Tensor | None) -> Tensor:
    fits = query.shape[2] % _BLOCK == 0 and query.shape[3] >= _SMALLEST_HEAD
    # Outside a compiled graph FlexAttention builds the whole score matrix.
    if starts is None or not fits or not torch.compiler.is_compiling():
        return cudnn_attention(query, key, value, starts)
    mixed = flex_attention(query, key, value, block_mask=block_mask(starts), enable_gqa=True)
    assert isinstance(mixed, Tensor)
    return mixed


def block_mask(starts: Tensor) -> BlockMask:
    """From each block's first and last start, where torch would test every pair of tokens."""
    by_block = starts.unflatten(1, (-1, _BLOCK))[:, None]  # the same for every head
    block = torch.arange(by_block.shape[2], dtype=torch.int32, device=starts.device)
    touched = (block <= block[:, None]) & (block >= by_block.amin(3, keepdim=True) // _BLOCK)
    whole = (block < block[:, None]) & (block * _BLOCK >= by_block.amax(3, keepdim=True))

    def is_visible(row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= starts[row, query])

    return BlockMask.from_kv_blocks(*_listed(touched & ~whole), *_listed(whole), _BLOCK, is_visible)


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """How many key blocks each query block has, and their numbers, first in each row."""
    order = chosen.int().argsort(dim=-1, descending=True, stable=True)
    return chosen.sum(-1, dtype=torch.int32), order.int()
