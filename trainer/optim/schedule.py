"""The learning rate of step k: a pure function, so there is nothing to checkpoint."""

import math

from .config import ScheduleConfig


def lr_factor(config: ScheduleConfig, step: int, steps: int) -> float:
    """The share of the peak rate that `step` uses. Steps count from 1 to `steps`."""
    warmup = min(config.warmup, steps // 10)
    if step <= warmup:
        return step / warmup
    if config.name == "constant":
        return 1.0
    decay_steps = steps - warmup if config.name == "cosine" else round(config.decay * steps)
    # The last step stops just short of the floor, so that it counts even if the floor is 0.
    progress = max(0, step - 1 - (steps - decay_steps)) / max(decay_steps, 1)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if config.name == "cosine" else 1 - progress
    return config.floor + (1 - config.floor) * remaining
