"""Published weights, under the names that a model gives its tensors, and back."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from ...common.errors import UserError
from ..base import Model
from ..config import is_torchtitan
from ..decoder import Decoder
from ..lora import is_adapter
from ..wrapped import Wrapped
from . import disk_names, hub
from .stored import Weights, aliases_of, check_fit, open_safetensors, tensors_of, untangle
from .torchtitan import open_torchtitan


def open_pretrained(source: str, model: Model) -> Weights:
    """Every tensor of `model` but its adapters. `source` is a Hub id or a folder."""
    aliases = aliases_of(model)
    if isinstance(model, Decoder) and model.shape.tied:
        aliases["lm_head.weight"] = "model.embed_tokens.weight"
    if is_torchtitan(source):
        if not isinstance(model, Decoder):
            raise UserError(f"{source} is a torchtitan checkpoint. Give a Llama's model.config.")
        weights = open_torchtitan(Path(source).expanduser(), model.shape.head_dim)
    else:
        weights = open_safetensors(hub.weight_files(source))
        is_wrapped = isinstance(model, Wrapped)
        weights = model.from_disk(weights) if is_wrapped else disk_names.from_hugging_face(weights)
    weights = untangle(weights, aliases, source)
    check_fit(weights, base_tensors(model), source)
    return weights


def to_disk(model: Model, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`tensors` must hold all of a block or none of it: a file may fuse some of them."""
    if isinstance(model, Wrapped):
        return model.to_disk(tensors)
    return disk_names.to_hugging_face(tensors)


def base_tensors(model: Model) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors_of(model).items() if not is_adapter(name)}
