"""Writes adapters as the folder that PEFT and vLLM load."""

import json
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor, nn

from ..lora import adapted_layers
from ..lora_config import LoraConfig


def write_peft(
    model: nn.Module, config: LoraConfig, base: str, read: Callable[[str], Tensor], folder: Path
) -> None:
    """`base` is the Hub id or folder of the frozen model. `read` gives a trained parameter."""
    layers = adapted_layers(model)
    weights = {
        f"base_model.model.{path}.{factor}.weight": read(f"{path}.{factor}").contiguous()
        for path in layers
        for factor in ("lora_A", "lora_B")
    }
    fields = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": config.rank,
        "lora_alpha": config.alpha or 2 * config.rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": any(layer.transposed for layer in layers.values()),
        "target_modules": _targets(model, set(layers)),
        "inference_mode": True,
    }
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(fields, indent=2) + "\n")


def _targets(model: nn.Module, paths: set[str]) -> list[str]:
    """Short names, unless PEFT would then match a layer that has no adapter."""
    short = {path.rpartition(".")[2] for path in paths}
    matched = {path for path, _ in model.named_modules() if path.rpartition(".")[2] in short}
    return sorted(short if matched == paths else paths)
