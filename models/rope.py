"""Rotary position embeddings, in Hugging Face's layout."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


class RotaryTables(nn.Module):
    """Built once and only ever sliced: Trainium cannot gather positions."""

    cos: Tensor
    sin: Tensor

    def __init__(self, rope: Mapping[str, Any], head_dim: int, length: int) -> None:
        super().__init__()
        angles = torch.outer(torch.arange(length).float(), _frequencies(rope, head_dim))[:, None]
        scale = _yarn_scale(rope) if rope["rope_type"] == "yarn" else 1.0
        self.register_buffer("cos", angles.cos() * scale, persistent=False)
        self.register_buffer("sin", angles.sin() * scale, persistent=False)

    def forward(self, length: int) -> tuple[Tensor, Tensor]:
        return self.cos[:length], self.sin[:length]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is [batch, sequence, heads, head_dim]; the tables are [sequence, 1, head_dim / 2]."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def _frequencies(rope: Mapping[str, Any], head_dim: int) -> Tensor:
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    # Each scaling keeps the fast frequencies, slows the slow ones, and blends those between.
    match rope["rope_type"]:
        case "linear":
            kept = 0.0
        case "llama3":
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clamp(0, 1)
        case "yarn":
            kept = 1 - _yarn_ramp(rope, head_dim)
        case _:
            return frequencies
    return kept * frequencies + (1 - kept) * frequencies / rope["factor"]


def _yarn_ramp(rope: Mapping[str, Any], head_dim: int) -> Tensor:
    def pair_that_makes(turns: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / turns
        return head_dim / 2 * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    low = pair_that_makes(rope.get("beta_fast") or 32)
    high = pair_that_makes(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    return ((torch.arange(head_dim // 2) - low) / (high - low or 1e-3)).clamp(0, 1)


def _yarn_scale(rope: Mapping[str, Any]) -> float:
    """YaRN also sharpens attention, by scaling queries and keys."""

    def growth(rate: float) -> float:
        return 1 + 0.1 * rate * math.log(max(rope["factor"], 1))

    if "attention_factor" in rope:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return growth(rope["mscale"]) / growth(rope["mscale_all_dim"])
    return growth(1)
