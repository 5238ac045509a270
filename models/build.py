"""Builds the model that a `model` section describes, without allocating its weights."""

from collections.abc import Mapping
from typing import Any

from ..common.errors import UserError
from . import own
from .base import Model, parameters_on_meta
from .config import ModelConfig
from .decoder import Decoder
from .families import FAMILIES
from .formats import hub
from .formats.record import Blueprint, read_record
from .kernels.choice import Kernels
from .lora import add_adapters
from .lora_config import LoraConfig
from .mlp import Mlp
from .shape import NotNative, read_shape, refuse_unknown_fields
from .wrapped import Wrapped


def build_model(config: ModelConfig, seq_len: int, kernels: Kernels, vocab_size: int) -> Model:
    """`vocab_size` is the tokenizer's, and serves an inline config that states none."""
    model = assemble(read_blueprint(config, seq_len, vocab_size), seq_len, kernels, config.lora)
    if isinstance(model, Wrapped) and model.longest and seq_len > model.longest:
        raise UserError(
            f"data.seq_len={seq_len} is more than the model's {model.longest} positions. "
            f"Use {model.longest} or less."
        )
    return model


def read_blueprint(config: ModelConfig, seq_len: int, vocab_size: int) -> Blueprint:
    source, choice = config.config or config.pretrained or {}, config.implementation
    if not isinstance(source, str | dict):
        raise UserError(f"model.config={source} must be a Hub id, a folder or a mapping of fields.")
    if isinstance(source, str) and (record := read_record(source)):
        if choice == "auto":
            return own.vouched(record.blueprint, choice, source)
        fields = record.blueprint.fields
    elif isinstance(source, str):
        fields = hub.read_config(source)
    else:
        fields = {"vocab_size": vocab_size} | source

    if ":" in choice:
        offered = {"vocab_size": vocab_size, "seq_len": seq_len}
        return Blueprint(offered | fields, own.absolute(choice))
    if "model_type" not in fields:
        raise UserError("The model's config has no model_type. Set it, as in llama.")
    if isinstance(source, dict):
        _refuse_unknown_fields(fields)
    if choice == "auto":
        choice = "transformers" if native_lacks(fields) else "native"
    return Blueprint(fields, choice)


def native_lacks(fields: Mapping[str, Any]) -> list[str]:
    try:
        if fields.get("model_type") != "mlp":
            read_shape(fields)
    except NotNative as refusal:
        return refusal.lacks
    return []


def assemble(
    blueprint: Blueprint, seq_len: int, kernels: Kernels, lora: LoraConfig | None = None
) -> Model:
    fields = blueprint.fields
    with parameters_on_meta():
        if blueprint.implementation == "transformers":
            from .general import General

            model = General(fields, seq_len)
            if fields["model_type"] in FAMILIES and (lacks := native_lacks(fields)):
                model.description += f" (the native decoder lacks {', '.join(lacks)})"
        elif blueprint.implementation != "native":
            model = own.build_own(blueprint.implementation, fields)
        elif fields["model_type"] == "mlp":
            model = Mlp(fields["hidden_size"], fields["num_hidden_layers"])
        else:
            model = Decoder(read_shape(fields), seq_len, kernels)
            model.description = f"native {model.description}"
        add_adapters(model, lora or LoraConfig())
    model.blueprint = blueprint
    return model


def _refuse_unknown_fields(fields: Mapping[str, Any]) -> None:
    """In a config that the user typed, a field of no meaning is a slip."""
    if fields["model_type"] in FAMILIES:
        refuse_unknown_fields(fields)
    elif fields["model_type"] == "mlp":
        sizes = {name: size for name, size in fields.items() if name != "model_type"}
        if sizes.keys() != {"vocab_size", "hidden_size", "num_hidden_layers"} or not all(
            type(size) is int and size > 0 for size in sizes.values()
        ):
            raise UserError("The MLP takes hidden_size and num_hidden_layers, both 1 or more.")
    else:
        from . import general

        general.refuse_unknown_fields(fields)
