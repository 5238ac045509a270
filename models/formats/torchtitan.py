"""Reads the model out of a torchtitan Llama checkpoint, without running its pickles' code."""

import io
import pickle
import re
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from ...common.errors import UserError
from .stored import Region, Stored, Weights

_NAMES = {
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    "attention_norm": "input_layernorm",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
}
_HARMLESS = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata\.(\w*Meta\w*|TensorProperties|_MEM_FORMAT_ENCODING)"
    r"|filesystem\._StorageInfo)|torch\.(Size|serialization\._get_layout)"
)


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib"):
            return PurePosixPath
        is_dtype = module == "torch" and isinstance(getattr(torch, name, None), torch.dtype)
        if is_dtype or _HARMLESS.fullmatch(f"{module}.{name}"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def open_torchtitan(folder: Path, head_dim: int) -> Weights:
    """Under the native decoder's names. The optimizer and the rest are passed over."""
    try:
        metadata = _MetadataUnpickler(io.BytesIO((folder / ".metadata").read_bytes())).load()
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"{folder / '.metadata'} could not be read: {error}.") from error
    places = {(at.fqn, at.offset): place for at, place in metadata.storage_data.items()}

    def read(name: str, region: Region) -> Tensor:
        values = torch.empty([own.stop - own.start for own in region])
        for chunk in metadata.state_dict_metadata[name].chunks:
            source, target = [], []
            for own, at, size in zip(region, chunk.offsets, chunk.sizes, strict=True):
                start, stop = max(own.start, at), min(own.stop, at + size)
                source.append(slice(start - at, stop - at))
                target.append(slice(start - own.start, stop - own.start))
            if all(part.start < part.stop for part in source):
                values[*target] = _load(folder, places[name, chunk.offsets])[*source]
        return values

    weights = {}
    for name, saved in metadata.state_dict_metadata.items():
        if match := re.fullmatch(r"(layers\.\d+\.|(?=\w+\.weight))(.+)\.weight", name):
            layer, part = match[1] and f"model.{match[1]}", match[2]
            stored = Stored(tuple(saved.size), partial(read, name))
            if part in ("attention.wq", "attention.wk"):
                stored = Stored(stored.shape, partial(_read_halved, stored, head_dim))
            weights[f"{layer}{_NAMES.get(part, part)}.weight"] = stored
    return weights


def _load(folder: Path, place: Any) -> Tensor:
    path = folder / place.relative_path
    try:
        with path.open("rb") as file:
            file.seek(place.offset)
            return torch.load(io.BytesIO(file.read(place.length)), "cpu", weights_only=True)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is missing or damaged. Copy the checkpoint again.") from error


def _read_halved(stored: Stored, head_dim: int, region: Region) -> Tensor:
    """torchtitan's RoPE pairs a head's neighbouring rows; ours pairs its two halves."""
    rows, columns = region
    start, stop = rows.start // head_dim * head_dim, -(-rows.stop // head_dim) * head_dim
    heads = stored.read((slice(start, stop), columns)).unflatten(0, (-1, head_dim // 2, 2))
    return heads.transpose(1, 2).flatten(0, 2)[rows.start - start : rows.stop - start]
