"""Attention as a few batched matmuls, each for a band of queries, for the CPU.

torch's flash kernel cuts a short sequence into tiles too small to keep a core busy, and takes up
to seven times as long. It suits a long one, unless there is a mask: then it skips nothing.
"""

from typing import Any

import torch
from torch import Tensor

from .attention import reference_attention

LONGEST_KEPT = 512  # a longer sequence has too many probabilities to keep, so they are made twice
_ROWS = 64

Band = tuple[slice, slice]  # some queries, and the keys that any of them sees


def banded_attention(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor | None, skips: bool = True
) -> Any:
    """`skips` reads a long sequence's `starts`, to leave out the keys before them."""
    length = query.shape[2]
    if query.dtype != torch.float32:  # flash keeps bf16's scores in fp32
        return reference_attention(query, key, value, starts)
    if length <= LONGEST_KEPT:
        bands = [(slice(at, at + _ROWS), slice(at + _ROWS)) for at in range(0, length, _ROWS)]
    elif starts is None or torch.compiler.is_compiling():
        return reference_attention(query, key, value, starts)
    else:
        rows = [slice(at, at + 2 * _ROWS) for at in range(0, length, 2 * _ROWS)]
        firsts = (int(starts[:, own].min()) if skips else 0 for own in rows)
        # Rounded down, since oneDNN builds a kernel for each size.
        bands = [(r, slice(at - at % _ROWS, r.stop)) for r, at in zip(rows, firsts, strict=True)]
    grouped = query.unflatten(1, (key.shape[1], -1))  # heads that share a key share a matmul
    mixed: Any = _Bands.apply(grouped, key.contiguous(), value.contiguous(), starts, bands)
    return mixed.flatten(1, 2)


class _Bands(torch.autograd.Function):
    """Queries are [batch, key heads, group, sequence, head_dim]. Autograd takes 40% longer."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, starts: Any, bands: list[Band]
    ) -> Tensor:
        mixed, saved, group = torch.empty_like(query), [], query.shape[2]
        for rows, seen in bands:
            scaled = (query[..., rows, :] * query.shape[4] ** -0.5).flatten(2, 3)
            weights = _weights(scaled, key, starts, rows, seen)
            mixed[..., rows, :] = (weights @ value[:, :, seen]).unflatten(2, (group, -1))
            saved += [scaled, weights if key.shape[2] <= LONGEST_KEPT else None]
        ctx.bands = bands
        ctx.save_for_backward(key, value, starts, *saved)
        return mixed

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        (key, value, starts, *saved), (grad,) = ctx.saved_tensors, grads
        of_query, of_key, of_value = torch.empty_like(grad), *map(torch.zeros_like, (key, value))
        for (rows, seen), scaled, kept in zip(ctx.bands, saved[::2], saved[1::2], strict=True):
            weights = _weights(scaled, key, starts, rows, seen) if kept is None else kept
            of_mixed = grad[..., rows, :].flatten(2, 3)
            of_weights = of_mixed @ value[:, :, seen].mT
            of_scores = torch._softmax_backward_data(of_weights, weights, -1, weights.dtype)
            of_query[..., rows, :] = (of_scores @ key[:, :, seen]).unflatten(2, (grad.shape[2], -1))
            of_key[:, :, seen] += of_scores.mT @ scaled
            of_value[:, :, seen] += weights.mT @ of_mixed
        return of_query.mul_(grad.shape[4] ** -0.5), of_key, of_value, None, None


def _weights(scaled: Tensor, key: Tensor, starts: Any, rows: slice, seen: slice) -> Tensor:
    """A band's probabilities: [batch, key heads, group x rows, seen]."""
    position = torch.arange(key.shape[2], device=key.device)
    hidden = position[seen] > position[rows, None]
    if starts is not None:
        hidden = hidden | (position[seen] < starts[:, None, None, rows, None])
    scores = scaled @ key[:, :, seen].mT
    scores.unflatten(2, (-1, hidden.shape[-2])).add_(torch.where(hidden, -torch.inf, 0.0))
    return torch.softmax(scores, -1, out=scores)
