"""Published weights, under the names that a model gives its tensors, and back."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ...common.errors import UserError
from ..base import Model
from ..config import is_torchtitan
from ..decoder import Decoder
from ..wrapped import Wrapped
from . import hub
from .stored import Region, Stored, Weights, open_safetensors, tensors_of
from .torchtitan import open_torchtitan

# Files hold each expert alone, and the native decoder stacks those of a layer.
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)\.weight")
_STACKED_EXPERTS = re.compile(r"(.+\.experts)\.(\w+)")


def open_pretrained(source: str, model: Model) -> Weights:
    """`source` is a Hub id or a folder."""
    if not is_torchtitan(source):
        weights = _from_disk(model, open_safetensors(hub.weight_files(source)))
    elif isinstance(model, Decoder):
        weights = open_torchtitan(Path(source).expanduser(), model.shape.head_dim)
    else:
        raise UserError(f"{source} is a torchtitan checkpoint. Give a Llama's model.config.")
    for alias, name in _aliases(model).items():  # files may hold either name, or both
        copy = weights.pop(alias, None)
        if copy and not torch.equal(weights.setdefault(name, copy).first_row(), copy.first_row()):
            raise UserError(
                f"The model ties {alias} to {name}, but they differ in {source}. "
                "Set tie_word_embeddings to false in its config."
            )
    return weights


def to_disk(model: Model, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`tensors` must hold all of a block or none of it: a file may fuse some of them."""
    if isinstance(model, Wrapped):
        return model.to_disk(tensors)
    on_disk = {}
    for name, tensor in tensors.items():
        if match := _STACKED_EXPERTS.fullmatch(name):
            on_disk |= {f"{match[1]}.{i}.{match[2]}.weight": part for i, part in enumerate(tensor)}
        else:
            on_disk[name] = tensor
    return on_disk


def _from_disk(model: Model, on_disk: Weights) -> Weights:
    if isinstance(model, Wrapped):
        return model.from_disk(on_disk)
    weights, experts = {}, {}
    for name, stored in on_disk.items():
        if match := _ONE_EXPERT.fullmatch(name):
            experts.setdefault(f"{match[1]}.{match[3]}", {})[int(match[2])] = stored
        elif not name.endswith("rotary_emb.inv_freq"):  # Llama 2's files hold this table
            weights[name] = stored
    for name, numbered in experts.items():
        parts = [numbered[number] for number in sorted(numbered)]
        weights[name] = Stored((len(parts), *parts[0].shape), partial(_read_stacked, parts))
    return weights


def _read_stacked(parts: list[Stored], region: Region) -> Tensor:
    return torch.stack([part.read(region[1:]) for part in parts[region[0]]])


def _aliases(model: Model) -> dict[str, str]:
    """The first name of each tied tensor, by its other names."""
    if isinstance(model, Decoder) and model.shape.tied:
        return {"lm_head.weight": "model.embed_tokens.weight"}
    first = {id(tensor): name for name, tensor in tensors_of(model).items()}
    state = model.state_dict(keep_vars=True)
    return {name: first[id(t)] for name, t in state.items() if first[id(t)] != name}
