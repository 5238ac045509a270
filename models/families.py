"""The model families that the native decoder covers, by Hugging Face `model_type`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    architecture: str  # the `transformers` class
    # The fields that it has beyond every family's, or with other defaults. All as `transformers`'.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    activation: str = "silu"  # silu is gated, relu2 is not
    qkv_bias: bool = False
    qk_norm: bool = False


SHARED_DEFAULTS = {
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
_BIASES = {"attention_bias": False, "mlp_bias": False}
_QWEN = {"num_key_value_heads": 32, "use_sliding_window": False, "sliding_window": 4096}
_QWEN_LAYERS = {"max_window_layers": 28, "layer_types": None}

FAMILIES = {
    "llama": Family("LlamaForCausalLM", _BIASES | {"max_position_embeddings": 2048}),
    "mistral": Family(
        "MistralForCausalLM",
        {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072},
    ),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN | _QWEN_LAYERS, qkv_bias=True),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _QWEN | _QWEN_LAYERS | {"head_dim": 128, "attention_bias": False},
        qk_norm=True,
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        {
            **_QWEN,
            "num_key_value_heads": 4,
            "attention_bias": False,
            "intermediate_size": 6144,  # of dense layers, of which there are none
            "num_experts": 128,
            "num_local_experts": None,  # the same, as transformers 5 writes it
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": False,
            "router_aux_loss_coef": 0.001,
        },
        qk_norm=True,
    ),
    "arcee": Family(
        "ArceeForCausalLM",
        _BIASES | {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096},
        activation="relu2",
    ),
}
