"""Small models written by transformers, with weights large enough to show any mistake."""

import argparse
import json
from importlib import import_module

import torch

from myelin.trainer.saved.loaded import Saved
from tests.support.ranks import myelin

VOCABULARY, LENGTH = 263, 48  # three times the length that the scaled RoPEs start from
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
NATIVE = {
    "llama2": {
        "model_type": "llama",
        "num_key_value_heads": 4,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    "llama3": {
        "model_type": "llama",
        "max_position_embeddings": 128,
        "rope_theta": 50.0,
        "rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 16},
    },
    "smollm2": {"model_type": "llama", "tie_word_embeddings": True, "rms_norm_eps": 1e-2},
    "mistral": {"model_type": "mistral", "sliding_window": 5, "head_dim": 12},
    "qwen2": {"model_type": "qwen2", "rope_scaling": _YARN, "sliding_window": 5},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "rope_theta": 1e6},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "num_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 16,
        "norm_topk_prob": True,
        "router_aux_loss_coef": 0.0,
    },
    "arcee": {
        "model_type": "arcee",
        "max_position_embeddings": 64,
        "rope_theta": 100.0,
        "rope_scaling": _YARN | {"beta_fast": 2.0, "beta_slow": 0.2, "mscale": 1.0},
    },
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GENERAL = {
    "gpt2": {"model_type": "gpt2", "max_position_embeddings": 64},
    "gemma2": {"model_type": "gemma2", "head_dim": 8, "sliding_window": 5},
    "phi3": {"model_type": "phi3"},
    "mixtral": {"model_type": "mixtral", **_EXPERTS},
    "gpt_oss": {"model_type": "gpt_oss", "head_dim": 8, "sliding_window": 5, **_EXPERTS},
    "deepseek_v3": {
        "model_type": "deepseek_v3",
        **{"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 8},
        **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "first_k_dense_replace": 1},
        **{"n_routed_experts": 12, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2},
        "moe_intermediate_size": 16,
    },
}


def publish(name, folder, **changes):
    """Saves one of the models above, and returns it."""
    from transformers import AutoConfig, AutoModelForCausalLM

    fields = json.loads(json.dumps(SIZES | (NATIVE | GENERAL)[name] | changes))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields)).eval()
    random = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        is_gain = tensor.dim() == 1 and key.endswith("weight")
        tensor.normal_(float(is_gain), 0.2, generator=random)
    model.save_pretrained(folder, max_shard_size="60KB")
    return model


def reload(folder, **options):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def tokens(rows=2):
    return torch.randint(VOCABULARY, (rows, LENGTH), generator=torch.Generator().manual_seed(1))


def load(source):
    return Saved(str(source)).load(LENGTH, torch.device("cpu"))


def logits_of(model, ids):
    if hasattr(model, "predict"):
        return model.predict(ids, None)[0]
    return model.logits(model.model(ids)).unflatten(0, ids.shape)


def train(run, *overrides, steps=2, **options):
    """A short run on random tokens that moves the weights far."""
    settings = ["data=synthetic", f"data.seq_len={LENGTH}", "train.global_batch=2", "device=cpu"]
    settings += [f"train.steps={steps}", "checkpoint.every=100", "optimizer.lr=0.03"]
    return myelin("train", *settings, f"run.dir={run}", *overrides, **options)


def command(name, *words):
    """A subcommand's exit code. In this process, which has transformers loaded already."""
    script, parser = import_module(f"myelin.scripts.{name}"), argparse.ArgumentParser()
    script.add_arguments(parser)
    return script.run(parser.parse_args([str(word) for word in words]))
