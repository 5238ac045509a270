"""Rotary position embeddings, in Hugging Face's layout."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..common.errors import UserError


class RotaryTables(nn.Module):
    """Built once and only ever sliced: Trainium cannot gather positions."""

    cos: Tensor
    sin: Tensor

    def __init__(self, rope: Mapping[str, Any], head_dim: int, length: int) -> None:
        super().__init__()
        angles = torch.outer(torch.arange(length).float(), _frequencies(rope, head_dim))[:, None]
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, length: int) -> tuple[Tensor, Tensor]:
        return self.cos[:length], self.sin[:length]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is [batch, sequence, heads, head_dim]; the tables are [sequence, 1, head_dim / 2]."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def _frequencies(rope: Mapping[str, Any], head_dim: int) -> Tensor:
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    match rope["rope_type"]:
        case "default":
            return frequencies
        case "linear":
            return frequencies / rope["factor"]
        case "llama3":
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            return kept * frequencies + (1 - kept) * frequencies / rope["factor"]
        case other:
            raise UserError(f"The model's RoPE type '{other}' is not implemented.")
