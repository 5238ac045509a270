"""The optimizers, by `optimizer.name`."""

from .base import Optimizer
from .elementwise import SGD, AdamW
from .muon import Muon

OPTIMIZERS: dict[str, type[Optimizer]] = {"adamw": AdamW, "muon": Muon, "sgd": SGD}
