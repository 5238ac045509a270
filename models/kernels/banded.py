"""Attention over short sequences as a few batched matmuls, for the CPU.

torch's flash kernel cuts a short sequence into tiles too small to keep a core busy, and takes up
to seven times as long. A long one has large tiles, and too many probabilities to keep.
"""

from typing import Any

import torch
from torch import Tensor

from .attention import reference_attention

_LONGEST = 512
_ROWS = 64  # queries in a band, which skips the keys after its last


def banded_attention(query: Tensor, key: Tensor, value: Tensor, starts: Tensor | None) -> Any:
    length = query.shape[2]
    if length > _LONGEST or query.dtype != torch.float32:  # flash keeps bf16's scores in fp32
        return reference_attention(query, key, value, starts)
    position = torch.arange(length, device=query.device)
    hidden = position > position[:, None]
    if starts is not None:
        hidden = hidden | (position < starts[:, None, None, :, None])
    bias = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
    grouped = query.unflatten(1, (key.shape[1], -1))  # heads that share a key share a matmul
    mixed: Any = _Bands.apply(grouped, key.contiguous(), value.contiguous(), bias)
    return mixed.flatten(1, 2)


class _Bands(torch.autograd.Function):
    """Queries are [batch, key heads, group, sequence, head_dim]. Autograd takes 40% longer."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
        mixed, saved = torch.empty_like(query), []
        for start in range(0, query.shape[3], _ROWS):
            rows, seen = slice(start, start + _ROWS), slice(start + _ROWS)
            band = (query[..., rows, :] * query.shape[4] ** -0.5).flatten(2, 3)
            weights = band @ key[:, :, seen].mT
            _by_head(weights, query).add_(bias[..., rows, seen])
            torch.softmax(weights, -1, out=weights)
            mixed[..., rows, :] = _by_head(weights @ value[:, :, seen], query)
            saved += [band, weights]
        ctx.save_for_backward(key, value, *saved)
        return mixed

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (key, value, *saved), (grad,) = ctx.saved_tensors, grads
        of_query, of_key, of_value = torch.empty_like(grad), *map(torch.zeros_like, (key, value))
        for start in range(0, grad.shape[3], _ROWS):
            rows, seen = slice(start, start + _ROWS), slice(start + _ROWS)
            band, weights, *saved = saved
            of_mixed = grad[..., rows, :].flatten(2, 3)
            of_weights = of_mixed @ value[:, :, seen].mT
            of_scores = torch._softmax_backward_data(of_weights, weights, -1, weights.dtype)
            of_query[..., rows, :] = _by_head(of_scores @ key[:, :, seen], grad)
            of_key[:, :, seen] += of_scores.mT @ band
            of_value[:, :, seen] += weights.mT @ of_mixed
        return of_query.mul_(grad.shape[4] ** -0.5), of_key, of_value, None


def _by_head(band: Tensor, like: Tensor) -> Tensor:
    return band.unflatten(2, (like.shape[2], -1))
