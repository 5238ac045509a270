"""The optimizers, by `optimizer.name`."""

from .base import Optimizer
from .elementwise import SGD, AdamW

OPTIMIZERS: dict[str, type[Optimizer]] = {"adamw": AdamW, "sgd": SGD}
