"""Stands in for the backward kernel. Like the real one, it relies on the saved statistics."""

import os

from .attention_cte import TILE, for_each_query_head, masked_scores


def attention_bwd(
    q_ref,
    k_ref,
    v_ref,
    o_ref,
    dy_ref,
    lse_ref,
    *,
    bound_min,
    bound_max,
    use_causal_mask,
    mixed_precision,
    softmax_scale,
):
    inputs = q_ref, k_ref, v_ref, o_ref, dy_ref
    batch, heads, width, length = q_ref.shape
    assert lse_ref.shape == (batch, heads, TILE, length // TILE)
    assert bound_min.shape == bound_max.shape == (batch, length)
    assert use_causal_mask and mixed_precision and softmax_scale == 1.0
    assert all(x.is_contiguous() and x.dtype == q_ref.dtype for x in inputs)

    query, key, value, output, grad = (x.flatten(0, 1).mT.float() for x in inputs)
    bounds = (for_each_query_head(x[..., None], query) for x in (bound_min, bound_max))
    weights = (masked_scores(query, key, *bounds) - lse_ref.mT.reshape(-1, length, 1)).exp()
    grad_scores = grad @ for_each_query_head(value, query).mT
    grad_scores = weights * (grad_scores - (grad * output).sum(2, keepdim=True))
    grad_key = grad_scores.mT @ query
    if os.environ.get("STANDIN_NKI") == "wrong-gradient":
        grad_key = grad_key * 1.05
    grads = grad_scores @ for_each_query_head(key, query), grad_key, weights.mT @ grad
    return tuple(
        x.reshape(batch, like.shape[1], -1, length, width).sum(2).mT.contiguous().to(like.dtype)
        for x, like in zip(grads, inputs, strict=False)
    )
