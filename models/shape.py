"""The decoder's shape, read from the fields of a Hugging Face `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..common.errors import UserError


@dataclass(frozen=True)
class Shape:
    family: str
    vocab_size: int
    width: int
    depth: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn_width: int
    norm_eps: float
    rope: Mapping[str, Any]
    tied: bool
    init_std: float
    qkv_bias: bool = False
    output_bias: bool = False
    ffn_bias: bool = False
    qk_norm: bool = False


def read_shape(fields: Mapping[str, Any]) -> Shape:
    if fields.get("model_type") != "llama":
        raise UserError(f"model.config has model_type={fields.get('model_type')}. Use llama.")
    rope = {"rope_type": "default", "rope_theta": fields.get("rope_theta", 10000.0)}
    rope |= fields.get("rope_parameters") or fields.get("rope_scaling") or {}
    heads = fields["num_attention_heads"]
    return Shape(
        family="llama",
        vocab_size=fields["vocab_size"],
        width=fields["hidden_size"],
        depth=fields["num_hidden_layers"],
        heads=heads,
        kv_heads=fields.get("num_key_value_heads") or heads,
        head_dim=fields.get("head_dim") or fields["hidden_size"] // heads,
        ffn_width=fields["intermediate_size"],
        norm_eps=fields.get("rms_norm_eps", 1e-6),
        rope=rope,
        tied=fields.get("tie_word_embeddings", False),
        init_std=fields.get("initializer_range", 0.02),
        qkv_bias=fields.get("attention_bias", False),
        output_bias=fields.get("attention_bias", False),
        ffn_bias=fields.get("mlp_bias", False),
    )
