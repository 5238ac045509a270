"""The parts of a decoder block. Hidden states are [tokens, width], sequences laid end to end.

Head counts are inferred from the weights, so a layer runs unchanged on a slice of them.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import relu, silu

from .kernels.choice import Kernels
from .kernels.in_place import InPlaceNorm, InPlaceRotation
from .linear import can_join, project
from .moe import Moe
from .rope import rotate
from .shape import Shape
from .swiglu import fused_swiglu


class Norm(nn.RMSNorm):
    def __init__(self, width: int, eps: float, kernels: Kernels) -> None:
        super().__init__(width, eps)
        self.kernels = kernels

    def forward(self, x: Tensor) -> Any:
        if self.kernels.works_in_place(x.dtype):
            return InPlaceNorm.apply(x, self.weight, self.eps)
        return super().forward(x)


class Attend(nn.Module):
    """The only place where tokens meet. Takes and returns [tokens, heads, head_dim]."""

    def __init__(self, kernels: Kernels, window: int | None = None) -> None:
        super().__init__()
        self.kernels, self.kernel, self.window = kernels, kernels.attention, window

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cos: Tensor,
        sin: Tensor,
        starts: Tensor | None,
    ) -> Tensor:
        query, key, value = (x.unflatten(0, (-1, cos.shape[0])) for x in (query, key, value))
        turn: Any = InPlaceRotation.apply if self.kernels.works_in_place(query.dtype) else rotate
        query, key = turn(query, cos, sin), turn(key, cos, sin)
        value = value.contiguous()  # or saving it would keep the unrotated queries and keys too
        batch, length = query.shape[:2]
        if self.window and self.window < length:
            position = torch.arange(length, dtype=torch.int32, device=query.device)
            first = (position - self.window + 1).clamp(min=0).expand(batch, length)
            starts = first if starts is None else torch.maximum(starts, first)
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        return self.kernel(query, key, value, starts).transpose(1, 2).flatten(0, 1)


class Attention(nn.Module):
    tp_plan = {"q_proj": "column", "k_proj": "column", "v_proj": "column", "o_proj": "row"}
    joined = ("q_proj", "k_proj", "v_proj")

    def __init__(self, shape: Shape, kernels: Kernels) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        query_width, key_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self.q_proj = nn.Linear(shape.width, query_width, shape.qkv_bias)
        self.k_proj = nn.Linear(shape.width, key_width, shape.qkv_bias)
        self.v_proj = nn.Linear(shape.width, key_width, shape.qkv_bias)
        self.o_proj = nn.Linear(query_width, shape.width, shape.output_bias)
        self.q_norm, self.k_norm = (
            Norm(shape.head_dim, shape.norm_eps, kernels) if shape.qk_norm else nn.Identity()
            for _ in range(2)
        )
        self.attend = Attend(kernels, shape.window)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, starts: Tensor | None) -> Tensor:
        query, key, value = (
            projected.unflatten(1, (-1, self.head_dim))
            for projected in project(x, self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = self.attend(self.q_norm(query), self.k_norm(key), value, cos, sin, starts)
        return self.o_proj(mixed.flatten(1))


class SwiGLU(nn.Module):
    tp_plan = {"gate_proj": "column", "up_proj": "column", "down_proj": "row"}
    joined = ("gate_proj", "up_proj")

    def __init__(self, shape: Shape, kernels: Kernels) -> None:
        super().__init__()
        self.kernels, self.is_fused, self.has_bias = kernels, False, shape.ffn_bias
        self.gate_proj = nn.Linear(shape.width, shape.ffn_width, shape.ffn_bias)
        self.up_proj = nn.Linear(shape.width, shape.ffn_width, shape.ffn_bias)
        self.down_proj = nn.Linear(shape.ffn_width, shape.width, shape.ffn_bias)

    def forward(self, x: Tensor) -> Tensor:
        layers = self.gate_proj, self.up_proj, self.down_proj
        is_fused = self.is_fused or self.kernels.works_in_place(x.dtype)
        if is_fused and not self.has_bias and can_join(x, *layers):
            return fused_swiglu(x, *layers)
        gate, up = project(x, self.gate_proj, self.up_proj)
        return self.down_proj(silu(gate) * up)


class ReluSquared(nn.Module):
    tp_plan = {"up_proj": "column", "down_proj": "row"}

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.up_proj = nn.Linear(shape.width, shape.ffn_width, shape.ffn_bias)
        self.down_proj = nn.Linear(shape.ffn_width, shape.width, shape.ffn_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(relu(self.up_proj(x)).square())


def _feed_forward(shape: Shape, kernels: Kernels) -> nn.Module:
    if shape.experts:
        return Moe(shape, kernels)
    return ReluSquared(shape) if shape.activation == "relu2" else SwiGLU(shape, kernels)


class Block(nn.Module):
    recomputable = ("attention_input", "feed_forward")  # most activations, and no attention

    def __init__(self, shape: Shape, kernels: Kernels) -> None:
        super().__init__()
        self.input_layernorm = Norm(shape.width, shape.norm_eps, kernels)
        self.self_attn = Attention(shape, kernels)
        self.post_attention_layernorm = Norm(shape.width, shape.norm_eps, kernels)
        self.mlp = _feed_forward(shape, kernels)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, starts: Tensor | None) -> Tensor:
        x = x + self.self_attn(self.attention_input(x), cos, sin, starts)
        return x + self.feed_forward(x)

    def attention_input(self, x: Tensor) -> Tensor:
        return self.input_layernorm(x)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.post_attention_layernorm(x))
