"""This process's place among the ranks, and agreement between their hosts. Free of torch."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

from ..common.errors import UserError

T = TypeVar("T")
R = TypeVar("R")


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

    def ask_main(self, value: T, answer: Callable[[list[T]], Sequence[R]]) -> R:
        """Rank 0 answers all ranks' values at once. Each gets its answer, or the `UserError`."""
        if self.size == 1:
            return answer([value])[0]
        import torch.distributed as dist

        values: Any = [None] * self.size if self.is_main else None
        dist.gather_object(value, values, dst=0, group=self.hosts)
        answers: Any = None
        if self.is_main:
            try:
                answers = list(answer(values))
            except UserError as error:
                answers = [error] * self.size
        own: list[Any] = [None]
        dist.scatter_object_list(own, answers, src=0, group=self.hosts)
        if isinstance(own[0], UserError):
            raise own[0]
        return own[0]

    def on_main(self, action: Callable[[], T]) -> T:
        """Runs `action` on rank 0. Every rank gets its result, or its `UserError`."""
        return self.ask_main(None, lambda _: [action()] * self.size)

    def on_all(self, action: Callable[[], object]) -> None:
        """Runs `action` on every rank. If any raises a `UserError`, all raise the first."""
        mistake = None
        try:
            action()
        except UserError as error:
            mistake = error
        if first := next(filter(None, self.gather(mistake)), None):
            raise first

    def for_another_thread(self, timeout: timedelta) -> "World":
        """The same ranks, on connections of their own. All ranks call this together."""
        if self.size == 1:
            return self
        import torch.distributed as dist

        return replace(self, hosts=dist.new_group(backend="gloo", timeout=timeout))
