"""Fills the weights that no checkpoint has: all of them at the start of a run."""

from ..models.config import ModelConfig
from ..parallel.initialize import initialize
from ..parallel.sharded import ShardedModel


def set_starting_weights(
    config: ModelConfig, seed: int, model: ShardedModel, resumed: bool
) -> None:
    """Checkpoints hold only trainable weights, so frozen ones are filled on a resume too."""
    unset = {n: w for n, w in model.weights.items() if not (resumed and n in model.trainable)}
    initialize(unset, model.module.initial, seed)
