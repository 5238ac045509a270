"""The weights of a model, wherever they are: published, in a run's checkpoint, or in a seed."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ...common.errors import UserError
from ...models import lora, own
from ...models.base import Model
from ...models.build import assemble
from ...models.config import brings_shape
from ...models.formats.pretrained import base_tensors, open_pretrained
from ...models.formats.record import Record, read_record
from ...models.formats.stored import Region, Stored, Weights, check_fit
from ...models.kernels.choice import Kernels
from ...models.wrapped import Wrapped
from ...parallel.initialize import initialize
from ...parallel.shards import Shard
from ..checkpoint.reader import Checkpoint, open_checkpoint
from ..config import Config

if TYPE_CHECKING:
    from ..setup import Setup

_SAMPLED_TENSORS = 16  # the last block's, at least


def open_base(pretrained: str | None, seed: int, model: Model) -> Weights:
    """What a run starts from: every tensor of `model` but its adapters."""
    if not pretrained:
        return model.drawn(seed) if isinstance(model, Wrapped) else _drawn(model, seed)
    if run := open_run(pretrained, model.blueprint.implementation):
        weights = run.weights()
        check_fit(weights, base_tensors(model), pretrained)
        return weights
    return open_pretrained(pretrained, model)


@dataclass(frozen=True)
class Run:
    """A run's model, as of one checkpoint."""

    record: Record
    checkpoint: Checkpoint

    @cached_property
    def model(self) -> Model:
        """On the meta device, with the run's adapters."""
        return assemble(self.record.blueprint, 1, Kernels(), self.checkpoint.config.model.lora)

    @property
    def has_published_base(self) -> bool:
        base = self.record.pretrained
        return bool(base and brings_shape(base) and not read_record(base))

    def trained(self, name: str) -> Tensor:
        return self.checkpoint.read(f"model.{name}")

    def weights(self) -> Weights:
        """With adapters merged."""
        checkpoint, wanted = self.checkpoint, base_tensors(self.model)
        saved = {name for name in wanted if f"model.{name}" in checkpoint.tensors}
        weights = {}
        if saved != wanted.keys():
            base = open_base(self.record.pretrained, checkpoint.config.seed, self.model)
            if self.record.frozen_sample:
                _check_unchanged(self.record, _sample(base, self.model))
            weights = {n: Stored(w.shape, partial(self._merged, n, w)) for n, w in base.items()}
        for name in saved:
            read = partial(checkpoint.read, f"model.{name}")
            weights[name] = Stored(tuple(wanted[name].shape), read)
        return weights

    def _merged(self, name: str, base: Stored, region: Region) -> Tensor:
        return lora.merge(self.model, name, base.read(region), self.trained, region)


def open_run(path: str, implementation: str) -> Run | None:
    """None unless `path` is a checkpoint, or a run folder, which stands for its newest."""
    if not (record := read_record(path)):
        return None
    blueprint = own.vouched(record.blueprint, implementation, path)
    return Run(replace(record, blueprint=blueprint), open_checkpoint(path))


def record_model(config: Config, setup: "Setup") -> None:
    """Writes `model.json`, and refuses to resume over frozen weights that have changed."""
    model, pretrained = assemble(setup.model.blueprint, 1, Kernels()), config.model.pretrained
    if pretrained and (folder := Path(pretrained).expanduser()).exists():
        pretrained = str(folder.resolve())
    sample = []
    if pretrained and config.model.lora.rank:
        sample = _sample(open_base(pretrained, config.seed, model), model)
    earlier = read_record(config.run_dir)
    if earlier and any(config.run_dir.glob("checkpoints/step-*")):
        _check_unchanged(earlier, sample)
    Record(model.blueprint, setup.precision, pretrained, sample).write(config.run_dir)


def _sample(weights: Weights, model: Model) -> list[float]:
    names = list(base_tensors(model))[-_SAMPLED_TENSORS:]
    return [weights[name].first_row().flatten()[0].item() for name in names]


def _check_unchanged(record: Record, sample: list[float]) -> None:
    recorded = record.frozen_sample
    if len(sample) != len(recorded) or not np.allclose(sample, recorded, rtol=1e-6):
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

    return {n: Stored(tuple(t.shape), partial(read, n, t)) for n, t in base_tensors(model).items()}
