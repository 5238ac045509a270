"""The weights of a model, wherever they are: published, in a run's checkpoint, or in a seed."""

import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...common.errors import UserError
from ...models.base import Model
from ...models.build import assemble
from ...models.formats.adapters import merge
from ...models.formats.pretrained import open_pretrained
from ...models.formats.record import Record, read_record
from ...models.formats.stored import Region, Stored, Weights, check_fit, tensors_of
from ...models.wrapped import Wrapped
from ...parallel.initialize import initialize
from ...parallel.shards import Shard
from ..checkpoint.format import saved_checkpoints
from ..checkpoint.reader import Checkpoint, open_checkpoint
from ..config import Config

if TYPE_CHECKING:
    from ..setup import Setup

_SAMPLED_TENSORS = 16  # the last block's, at least


def open_weights(source: str | None, model: Model, seed: int = 0) -> Weights:
    """Every tensor of `model`, which has no adapters. With no source, its initial weights."""
    if not source:
        return model.drawn(seed) if isinstance(model, Wrapped) else _drawn(model, seed)
    if record := read_record(source):
        checkpoint = open_checkpoint(source)
        weights = trained_weights(checkpoint)
        if not weights.keys() >= tensors_of(model).keys():  # a checkpoint leaves out frozen ones
            base = open_weights(record.pretrained, model, checkpoint.config.seed)
            _check_unchanged(record, base, model)
            weights = merge(base | weights, model, checkpoint.config.model.lora)
    else:
        weights = open_pretrained(source, model)
    check_fit(weights, model, source)
    return weights


def trained_weights(checkpoint: Checkpoint) -> Weights:
    return {
        name.removeprefix("model."): Stored(tuple(saved.shape), partial(checkpoint.read, name))
        for name, saved in checkpoint.tensors.items()
        if name.startswith("model.")
    }


def record_model(config: Config, setup: "Setup") -> None:
    """Writes `model.json`, and refuses to resume over frozen weights that have changed."""
    blueprint, pretrained, sample = setup.model.blueprint, config.model.pretrained, []
    if pretrained and (folder := Path(pretrained).expanduser()).exists():
        pretrained = str(folder.resolve())
    if pretrained and config.model.lora.rank:
        model = assemble(blueprint)
        base, saved = open_weights(pretrained, model), saved_checkpoints(config.run_dir)
        if saved and (earlier := read_record(saved[max(saved)])):
            _check_unchanged(earlier, base, model)
        sample = _sample(base, model)
    Record(blueprint, setup.precision, pretrained, sample).write(config.run_dir)


def _sample(weights: Weights, model: Model) -> list[float]:
    names = list(tensors_of(model))[-_SAMPLED_TENSORS:]
    return [weights[name].first_row().flatten()[0].item() for name in names]


def _check_unchanged(record: Record, base: Weights, model: Model) -> None:
    is_close = partial(math.isclose, rel_tol=1e-6, abs_tol=1e-8)
    if record.frozen_sample and not all(map(is_close, _sample(base, model), record.frozen_sample)):
        raise UserError(
            f"The weights of {record.pretrained} have changed since this run's adapters were "
            "trained on them. Restore them, or start a new run with another run.dir."
        )


def _drawn(model: Model, seed: int) -> Weights:
    def read(name: str, tensor: Tensor, region: Region) -> Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            return tensor[region]  # a buffer, which has its values
        values = torch.empty([part.stop - part.start for part in region])
        shard = Shard(values, tensor.shape, tuple(part.start for part in region))
        initialize({name: shard}, model.initial, seed)
        return values

    return {n: Stored(tuple(t.shape), partial(read, n, t)) for n, t in tensors_of(model).items()}
