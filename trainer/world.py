"""This process's place among the ranks, and agreement between their hosts. Free of torch."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ..common.errors import UserError

T = TypeVar("T")


@dataclass
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    hosts: Any = None  # a gloo group, once the backend has started

    @staticmethod
    def from_environment() -> "World":
        """As torchrun describes it."""
        names = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        return World(*(int(os.environ.get(name, default)) for name, default in names.items()))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank. Never touches the device."""
        if self.size == 1:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.hosts)
        return values

    def on_main(self, action: Callable[[], T]) -> T:
        """Runs `action` on rank 0. Every rank gets its result, or its `UserError`."""
        outcome: Any = None
        if self.is_main:
            try:
                outcome = action()
            except UserError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, UserError):
            raise outcome
        return outcome
