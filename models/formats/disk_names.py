"""Between the native decoder's parameters and the tensors in Hugging Face files."""

import re
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from .stored import Region, Stored, Weights

_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)\.weight")
_STACKED_EXPERTS = re.compile(r"(.+\.experts)\.(\w+)")


def from_hugging_face(on_disk: Weights) -> Weights:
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


def to_hugging_face(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    on_disk = {}
    for name, tensor in tensors.items():
        if match := _STACKED_EXPERTS.fullmatch(name):
            on_disk |= {f"{match[1]}.{i}.{match[2]}.weight": part for i, part in enumerate(tensor)}
        else:
            on_disk[name] = tensor
    return on_disk


def _read_stacked(parts: list[Stored], region: Region) -> Tensor:
    return torch.stack([part.read(region[1:]) for part in parts[region[0]]])
