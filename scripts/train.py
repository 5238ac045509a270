"""`myelin train`: the same as `train.py`."""

from ..trainer.launch import add_arguments, run

__all__ = ["add_arguments", "run"]
