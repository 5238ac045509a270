"""Builds the model that a `model` section describes, without allocating its weights."""

import json
from pathlib import Path
from typing import Any

from ..common.errors import UserError
from .base import Model, parameters_on_meta
from .config import ModelConfig
from .decoder import Decoder
from .kernels.choice import Kernels
from .mlp import Mlp
from .shape import read_shape, refuse_unknown_fields


def build_model(config: ModelConfig, seq_len: int, kernels: Kernels, vocab_size: int) -> Model:
    """`vocab_size` is the tokenizer's, and serves an inline config that states none."""
    fields = {"vocab_size": vocab_size} | read_fields(config)
    with parameters_on_meta():
        if fields.get("model_type") == "mlp":
            return Mlp(fields["hidden_size"], fields["num_hidden_layers"])
        return Decoder(read_shape(fields), seq_len, kernels)


def read_fields(config: ModelConfig) -> dict[str, Any]:
    if isinstance(config.config, dict):
        refuse_unknown_fields(config.config)
        return config.config
    from huggingface_hub import hf_hub_download

    source = config.config
    try:
        is_local = Path(source).is_dir()
        file = Path(source, "config.json") if is_local else hf_hub_download(source, "config.json")
        return json.loads(Path(file).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"model.config={source} could not be read: {error}") from error
