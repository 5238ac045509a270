"""Runs a model a token at a time, keeping what it computed for the tokens before."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from ..common.errors import UserError
from .base import Model
from .decoder import Decoder
from .layers import Attention
from .rope import rotate
from .wrapped import Wrapped


def start_reading(model: Model, capacity: int) -> Callable[[list[int]], Tensor]:
    """A function that takes further tokens, and returns the logits of the next, on the host.

    It reads one sequence of at most `capacity` tokens. A native model can do nothing else after.
    """
    if isinstance(model, Decoder):
        return _NativeReader(model, capacity)
    if isinstance(model, Wrapped):
        return _WrappedReader(model)
    raise UserError(f"{model.description} returns a loss, not logits, so it cannot generate.")


class _NativeReader:
    """After the prompt, every call has the same shapes, and the position is a tensor."""

    def __init__(self, model: Decoder, capacity: int) -> None:
        self.model, self.capacity, self.seen = model, capacity, 0
        self.device = next(model.parameters()).device
        self.tables = [table.cpu() for table in model.model.rotary(capacity)]
        for layer in model.modules():
            if isinstance(layer, Attention):
                layer.register_module("attend", _CachedAttend(self))

    @torch.no_grad()
    def __call__(self, ids: list[int]) -> Tensor:
        # Made on the host: Trainium cannot gather positions.
        positions = torch.arange(self.seen, self.seen + len(ids))
        age = positions[:, None] - torch.arange(self.capacity)
        visible = (age >= 0) & (age < (self.model.shape.window or self.capacity))
        self.cos, self.sin = (table[positions].to(self.device) for table in self.tables)
        self.positions, self.visible = positions.to(self.device), visible.to(self.device)
        self.seen += len(ids)
        hidden = self.model.model(torch.tensor([ids], dtype=torch.int32).to(self.device))
        return self.model.logits(hidden[-1:])[0].float().cpu()


class _CachedAttend(nn.Module):
    """Stands in for `Attend`. The cache is [1, heads, capacity, head_dim]."""

    def __init__(self, reader: _NativeReader) -> None:
        super().__init__()
        self.reader, self.cache = reader, []

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_from_zero: Any) -> Tensor:
        at = self.reader
        query, key = rotate(query, at.cos, at.sin), rotate(key, at.cos, at.sin)
        query, *new = (x.transpose(0, 1)[None] for x in (query, key, value))
        if not self.cache:
            self.cache = [x.new_zeros(1, x.shape[1], at.capacity, x.shape[3]) for x in new]
        keys, values = (
            cache.index_copy_(2, at.positions, x) for cache, x in zip(self.cache, new, strict=True)
        )
        mixed = scaled_dot_product_attention(query, keys, values, at.visible, enable_gqa=True)
        return mixed[0].transpose(0, 1)


class _WrappedReader:
    """Uses a `transformers` model's own cache. A module with none reads the text again."""

    def __init__(self, model: Wrapped) -> None:
        self.model, self.ids, self.cache = model, [], None
        self.device = next(model.parameters()).device
        accepted = inspect.signature(model.net.forward).parameters
        names = ("cache", "past_key_values", "cache_params")  # by release and by model
        self.cache_name = next((n for n in names if n in accepted and "use_cache" in accepted), "")

    @torch.no_grad()
    def __call__(self, ids: list[int]) -> Tensor:
        self.ids += ids
        unread = torch.tensor([self.ids if self.cache is None else ids]).to(self.device)
        if self.cache_name:
            output = self.model.net(unread, use_cache=True, **{self.cache_name: self.cache})
            logits, self.cache = output.logits, output.get(self.cache_name)
        else:
            logits, _ = self.model.predict(unread, None)
        return logits[0, -1].float().cpu()
