"""The model families that the native decoder covers, by Hugging Face `model_type`."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    defaults: dict[str, Any]  # its optional fields, at the values that `transformers` gives them
    activation: str = "silu"  # silu is gated, relu2 is not
    qkv_bias: bool = False
    qk_norm: bool = False


_ALL = {
    "num_key_value_heads": None,
    "head_dim": None,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "initializer_range": 0.02,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "rope_parameters": None,
}
_LLAMA = _ALL | {"attention_bias": False, "mlp_bias": False, "max_position_embeddings": 2048}
_MISTRAL = {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072}
_QWEN = _ALL | {"num_key_value_heads": 32, "use_sliding_window": False, "sliding_window": 4096}
_QWEN2 = _QWEN | {"max_window_layers": 28, "layer_types": None}
_QWEN3_MOE = _QWEN | {
    "num_key_value_heads": 4,
    "attention_bias": False,
    "intermediate_size": 6144,  # of dense layers, of which there are none
    "num_experts": 128,
    "num_local_experts": None,  # the same, as transformers 5 writes it
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "router_aux_loss_coef": 0.001,
}

FAMILIES = {
    "llama": Family(_LLAMA),
    "mistral": Family(_ALL | _MISTRAL),
    "qwen2": Family(_QWEN2, qkv_bias=True),
    "qwen3": Family(_QWEN2 | {"head_dim": 128, "attention_bias": False}, qk_norm=True),
    "qwen3_moe": Family(_QWEN3_MOE, qk_norm=True),
    "arcee": Family(_LLAMA | {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}, "relu2"),
}
