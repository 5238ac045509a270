"""Builds the model that a `model` section describes, without allocating its weights."""

import shlex
from typing import Any

from ..common.errors import UserError, suggest
from . import own
from .base import Model, parameters_on_meta
from .config import ModelConfig
from .decoder import Decoder
from .families import FAMILIES
from .formats import hub
from .formats.record import Blueprint, read_record
from .kernels.choice import Kernels
from .lora import add_adapters
from .mlp import Mlp
from .shape import native_lacks, read_field, read_shape, stated_and_known
from .wrapped import Wrapped


def build_model(config: ModelConfig, seq_len: int, kernels: Kernels, vocab_size: int) -> Model:
    """`vocab_size` is the tokenizer's, and serves an inline config that states none."""
    model = assemble(read_blueprint(config, seq_len, vocab_size), seq_len, kernels)
    if isinstance(model, Wrapped) and model.longest and seq_len > model.longest:
        raise UserError(
            f"data.seq_len={seq_len} is more than the model's {model.longest} positions. "
            f"Use {model.longest} or less."
        )
    if config.lora.rank:
        add_adapters(model, config.lora)
    return model


def read_blueprint(config: ModelConfig, seq_len: int, vocab_size: int) -> Blueprint:
    source, choice = config.config or config.pretrained or {}, config.implementation
    if isinstance(source, dict):
        fields = {"vocab_size": vocab_size} | source
    elif not isinstance(source, str):
        raise UserError(f"model.config={source} must be a Hub id, a folder or a mapping of fields.")
    elif record := read_record(source):
        fields, recorded = record.blueprint.fields, record.blueprint.implementation
        # A run folder may be someone else's, so the class in its record is never imported unasked.
        if ":" not in choice and recorded not in ("native", "transformers"):
            raise UserError(
                f"{source} was trained with the class {recorded}. If you trust that code, add "
                f"--implementation {shlex.quote(recorded)}, or to train, set model.implementation."
            )
        if choice == "auto":
            choice = recorded
        elif config.pretrained == source and ":" not in choice and choice != recorded:
            raise UserError(
                f"{source} holds the weights of the {recorded} implementation. For {choice}, "
                "export the run and start from that folder."
            )
    else:
        fields = hub.read_config(source)

    if ":" in choice:
        offered = {"vocab_size": vocab_size, "seq_len": seq_len}
        return Blueprint(offered | fields, own.absolute(choice))
    if not isinstance(fields.get("model_type"), str):
        raise UserError("The model's config has no model_type. Set it, as in llama.")
    if isinstance(source, dict):
        _refuse_slips(fields)
    if choice == "auto":
        is_native = fields["model_type"] == "mlp" or not native_lacks(fields)
        choice = "native" if is_native else "transformers"
    return Blueprint(fields, choice)


def assemble(blueprint: Blueprint, seq_len: int = 1, kernels: Kernels | None = None) -> Model:
    """The model alone, without adapters."""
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
            model = Mlp(read_field(fields, "hidden_size"), read_field(fields, "num_hidden_layers"))
        else:
            model = Decoder(read_shape(fields), seq_len, kernels or Kernels())
            model.description = f"native {model.description}"
    model.blueprint = blueprint
    return model


def _refuse_slips(fields: dict[str, Any]) -> None:
    """In a config that the user typed, a field of no meaning leaves the intended one unset."""
    kind = fields["model_type"]
    if kind == "mlp":
        known = {"model_type", "vocab_size", "hidden_size", "num_hidden_layers"}
    elif kind in FAMILIES:
        fields, known = stated_and_known(fields)
    else:
        from .general import known_fields

        known = known_fields(fields)
    for name in sorted(fields.keys() - known):
        raise UserError(
            f"model.config has no field '{name}' for model_type={kind}. {suggest(name, known)}"
        )
