"""The state of torch's random number generators, which dropout draws from."""

from typing import Any

import torch

from ...parallel.shards import Shard
from ..backends.base import Backend
from ..world import World
from .reader import Checkpoint


def generator_state(backend: Backend, world: World) -> dict[str, Shard]:
    """One row for each rank."""
    states = {name: module.get_rng_state() for name, module in _generators(backend).items()}
    return {
        name: Shard(row[None], torch.Size([world.size, len(row)]), (world.rank, 0))
        for name, row in states.items()
    }


def restore_generators(checkpoint: Checkpoint, backend: Backend, world: World) -> None:
    state, saved = generator_state(backend, world), checkpoint.tensors
    if not all(name in saved and saved[name].shape == row.shape for name, row in state.items()):
        # Other ranks or devices cannot go on with the same draws, but must not repeat the first.
        torch.manual_seed(hash((torch.initial_seed(), checkpoint.step)) % 2**63)
        return
    checkpoint.load(state)
    for name, module in _generators(backend).items():
        module.set_rng_state(state[name].local[0].clone())


def _generators(backend: Backend) -> dict[str, Any]:
    """The device's comes first: setting Neuron's also reseeds the host's."""
    has_its_own = hasattr(backend.module, "get_rng_state")
    device = {f"random.{backend.name}": backend.module} if has_its_own else {}
    return device | {"random.host": torch}
