"""Stands in for the forward kernel: its documented layouts and checks, on plain torch.

STANDIN_NKI plants a fault: `ignores-bounds`, `wrong-gradient` or `raises`.
"""

import os

import torch

TILE = 128


def masked_scores(query, key, low, high):
    """`query` is [batch x heads, length, width], and the bounds [batch x heads, length, 1]."""
    assert low.shape == high.shape == (*query.shape[:2], 1)
    assert low.dtype == high.dtype == torch.float32
    position = torch.arange(query.shape[1], device=query.device)
    visible = position <= position[:, None]
    if os.environ.get("STANDIN_NKI") != "ignores-bounds":
        visible = visible & (position >= low) & (position < high)
    return (query.float() @ for_each_query_head(key, query).mT).masked_fill(~visible, -torch.inf)


def for_each_query_head(x, query):
    return x.float()[:, None].expand(-1, len(query) // len(x), -1, -1).flatten(0, 1)


def attention_cte(
    q, k, v, scale=1.0, causal_mask=True, *, tp_q, tp_k, cache_softmax, bound_min, bound_max
):
    assert os.environ.get("STANDIN_NKI") != "raises", "out of SBUF"
    assert scale == 1.0 and causal_mask and tp_q and tp_k and cache_softmax
    assert all(x.is_contiguous() for x in (q, k, v, bound_min, bound_max))
    scores = masked_scores(q, k, bound_min, bound_max)
    largest = scores.amax(2)
    total = (scores - largest[..., None]).exp().sum(2)
    output = scores.softmax(2) @ for_each_query_head(v, q)
    statistics = (x.unflatten(1, (-1, TILE)).mT.contiguous() for x in (-largest, 1 / total))
    return output.to(q.dtype), *statistics
