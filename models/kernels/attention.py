"""Causal attention. Shapes are [batch, heads, sequence, head_dim]; keys may have fewer heads.

`starts` is None, or int32 [batch, sequence]: the first position that each query may see. It
expresses both isolated documents and sliding windows.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

AttentionKernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def reference_attention(query: Tensor, key: Tensor, value: Tensor, starts: Tensor | None) -> Tensor:
    """torch's own choice of kernel: flash on CPU and, without `starts`, on Neuron."""
    if starts is None:
        return scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    position = torch.arange(query.shape[2], dtype=torch.int32, device=query.device)
    visible = (position <= position[:, None]) & (position >= starts[:, None, :, None])
    return scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)


def cudnn_attention(query: Tensor, key: Tensor, value: Tensor, starts: Tensor | None) -> Tensor:
    """Prefers cuDNN, the fastest on Hopper, to the flash kernel that torch would pick."""
    order = [
        SDPBackend.CUDNN_ATTENTION,
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
        SDPBackend.MATH,
    ]
    if query.dtype == torch.float32:  # the only fused fp32 kernel takes no grouped heads
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    with sdpa_kernel(order, set_priority=True):
        return reference_attention(query, key, value, starts)
