"""Trained LoRA adapters: merged into their base, or as the folder that PEFT and vLLM load."""

import json
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from ..config import LoraConfig
from ..lora import is_transposed
from ..wrapped import PREFIX, Wrapped
from .stored import Region, Stored, Weights


def merge(weights: Weights, model: nn.Module, config: LoraConfig) -> Weights:
    """Adds each adapter to the weight of its layer, in fp32."""

    def read(base: Stored, a: Stored, b: Stored, transposed: bool, region: Region) -> Tensor:
        left, right = (a.whole().T, b.whole().T) if transposed else (b.whole(), a.whole())
        return base.read(region).float() + config.scale * left[region[0]] @ right[:, region[1]]

    weights = dict(weights)
    for path, layer in _adapted_layers(weights, model).items():
        base, a, b = (weights.pop(f"{path}.{name}") for name in ("weight", "lora_A", "lora_B"))
        merged = partial(read, base, a, b, is_transposed(layer))
        weights[f"{path}.weight"] = Stored(base.shape, merged)
    return weights


def write_peft(
    adapters: Weights, model: nn.Module, config: LoraConfig, base: str, folder: Path
) -> None:
    """`base` is the Hub id or folder of the frozen model."""
    from safetensors.torch import save_file

    if isinstance(model, Wrapped):
        model, adapters = model.net, {n.removeprefix(PREFIX): w for n, w in adapters.items()}
    layers = _adapted_layers(adapters, model)
    short = {path.rpartition(".")[2] for path in layers}
    matched = {path for path, _ in model.named_modules() if path.rpartition(".")[2] in short}
    fields = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": config.rank,
        "lora_alpha": config.alpha or 2 * config.rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": any(map(is_transposed, layers.values())),
        # Short names, unless PEFT would then match a layer that has no adapter.
        "target_modules": sorted(short if matched == layers.keys() else layers),
        "inference_mode": True,
    }
    tensors = {f"base_model.model.{name}.weight": w.whole() for name, w in adapters.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(fields, indent=2) + "\n")


def _adapted_layers(weights: Weights, model: nn.Module) -> dict[str, nn.Module]:
    return {path: layer for path, layer in model.named_modules() if f"{path}.lora_A" in weights}
