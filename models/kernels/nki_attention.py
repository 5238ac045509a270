"""The NKI Library's flash attention, with a lower bound for each query. Not yet run on hardware.

Importing this needs the Neuron SDK. Shapes are those of `attention.py`.
"""
# pyright: reportMissingImports=false

from typing import Any

import torch
from nkilib.core.attention.attention_bwd import attention_bwd
from nkilib.core.attention.attention_cte import attention_cte
from torch import Tensor
from torch_neuronx import nki_op, wrap_nki
from torch_neuronx.utils import get_logical_neuron_cores

_GRID = (int(get_logical_neuron_cores()),)  # the physical cores of this rank
_forward_kernel, _backward_kernel = wrap_nki(attention_cte), wrap_nki(attention_bwd)


def attention(query: Tensor, key: Tensor, value: Tensor, starts: Tensor | None) -> Tensor:
    assert starts is not None  # without bounds, the compiler has its own flash kernel
    # Scaled here, since some of the kernel's masks work only with a scale of 1.
    return _forward(query * query.shape[3] ** -0.5, key, value, starts)[0]


@nki_op("myelin::nki_attention", mutates_args={})
def _forward(query: Tensor, key: Tensor, value: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """The output, and each query's log-sum-exp in the layout that the backward kernel reads."""
    batch, heads = query.shape[:2]
    low, high = (_fold_heads(x[:, None, :, None].expand(-1, heads, -1, 1)) for x in _bounds(starts))
    output, negated_max, reciprocal_sum = _forward_kernel[_GRID](
        *map(_fold_heads, (query, key, value)),
        scale=1.0,
        causal_mask=True,
        tp_q=True,
        tp_k=True,
        cache_softmax=True,
        bound_min=low,
        bound_max=high,
    )
    log_sum_exp = -(negated_max + reciprocal_sum.log())
    return output.unflatten(0, (batch, heads)), log_sum_exp.unflatten(0, (batch, heads))


@nki_op("myelin::nki_attention_backward", mutates_args={})
def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    grad_output: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    low, high = _bounds(starts)
    grad_query, grad_key, grad_value = _backward_kernel[_GRID](
        *map(_transpose, (query, key, value, output, grad_output)),
        log_sum_exp,
        bound_min=low,
        bound_max=high,
        use_causal_mask=True,
        mixed_precision=True,
        softmax_scale=1.0,
    )
    return _transpose(grad_query), _transpose(grad_key), _transpose(grad_value)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)


def _differentiate(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, starts, output, log_sum_exp = ctx.saved_tensors
    return *_backward(query, key, value, starts, output, log_sum_exp, grad_output), None


torch.library.register_autograd("myelin::nki_attention", _differentiate, setup_context=_save)


def _bounds(starts: Tensor) -> tuple[Tensor, Tensor]:
    """Query i sees keys from `low[i]` up to but not including `high[i]`."""
    ends = torch.arange(1, starts.shape[1] + 1, dtype=torch.float32, device=starts.device)
    return starts.float(), ends.expand_as(starts).contiguous()


def _fold_heads(x: Tensor) -> Tensor:
    return x.flatten(0, 1).contiguous()


def _transpose(x: Tensor) -> Tensor:
    return x.transpose(2, 3).contiguous()
