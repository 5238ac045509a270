"""Fills the weights that no checkpoint has: all of them at the start of a run."""

import torch

from ..models.build import assemble
from ..models.config import ModelConfig
from ..models.formats.stored import tensors_of
from ..models.lora import is_adapter
from ..models.wrapped import Wrapped
from ..parallel.initialize import initialize
from ..parallel.sharded import ShardedModel
from ..parallel.shards import Shard
from .saved.weights import open_weights


def set_starting_weights(
    config: ModelConfig, seed: int, model: ShardedModel, resumed: bool
) -> None:
    """Checkpoints hold only trainable weights, so the others are filled on a resume too."""
    module = model.module
    unset = {n: w for n, w in model.weights.items() if not (resumed and n in model.trainable)}
    stored = {}
    if config.pretrained or isinstance(module, Wrapped):
        stored = {name: unset.pop(name) for name in list(unset) if not is_adapter(name)}
        saved = tensors_of(module)
        stored |= {n: Shard.whole(buffer) for n, buffer in module.named_buffers() if n in saved}
    initialize(unset, module.initial, seed)
    if not stored:
        return
    # Built again, because this rank's module has been cut up.
    weights = open_weights(config.pretrained, assemble(module.blueprint), seed)
    with torch.no_grad():
        for name, shard in stored.items():
            if shard.local.numel():
                shard.local.copy_(weights[name].read(shard.region))
