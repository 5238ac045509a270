"""Attention over short sequences as a few batched matmuls, for the CPU.

torch's flash kernel cuts a short sequence into tiles too small to keep a core busy, and takes up
to seven times as long. A long one has large tiles, and too many probabilities to keep.
"""

import torch
from torch import Tensor

from .attention import reference_attention

_LONGEST = 512
_ROWS = 64  # queries in a band, which skips the keys after its last


def banded_attention(query: Tensor, key: Tensor, value: Tensor, starts: Tensor | None) -> Tensor:
    length, head_dim = query.shape[2:]
    if length > _LONGEST or query.dtype != torch.float32:  # flash keeps bf16's scores in fp32
        return reference_attention(query, key, value, starts)
    position = torch.arange(length, device=query.device)
    hidden = position > position[:, None, None]
    if starts is not None:
        hidden = hidden | (position < starts[:, None, :, None, None])
    bias = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
    # [batch, key heads, sequence, group, head_dim]: heads that share a key share a matmul.
    grouped = (query * head_dim**-0.5).unflatten(1, (key.shape[1], -1)).transpose(2, 3)
    key, value, mixed, end = key.contiguous(), value.contiguous(), [], 0
    for band, band_bias in zip(grouped.split(_ROWS, 2), bias.split(_ROWS, -3), strict=True):
        end += band.shape[2]
        scores = torch.einsum("bhqgd,bhkd->bhqgk", band, key[:, :, :end])
        weights = (scores + band_bias[..., :end]).softmax(-1)
        mixed.append(torch.einsum("bhqgk,bhkd->bqhgd", weights, value[:, :, :end]))
    return torch.cat(mixed, 1).flatten(2, 3).transpose(1, 2)
