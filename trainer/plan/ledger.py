"""Follows each allocation from birth to death, and says what was alive at the peak.

torch's own trackers follow neither compiled graphs nor a step of several micro-batches.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

KINDS = ("weights", "optimizer", "gradients", "gathered weights", "activations", "temporaries")


@dataclass(eq=False)
class _Allocation:
    size: int
    born: int  # passes are counted: forward ones are even, backward ones odd
    died: int | None = None
    label: str | None = None
    needs: Any = None  # what a value that is never stored is computed from

    @property
    def kind(self) -> str:
        if self.label or self.died == self.born:
            return self.label or "temporaries"
        return "gradients" if self.born % 2 else "activations"


class Ledger:
    def __init__(self) -> None:
        self.live = 0
        self.high = 0  # the most that has been live since a caller last set it
        self._allocations: dict[int, _Allocation] = {}
        self._changes: list[tuple[_Allocation, int]] = []
        self._peak, self._changes_at_peak, self._pass = 0, 0, 0

    def add(self, tensor: Tensor, fused_from: Any = None) -> None:
        """A value that the compiler fuses away takes no room, but keeps its inputs alive."""
        if (torch._C._current_graph_task_id() != -1) != self._pass % 2:
            self._pass += 1
        storage = tensor.untyped_storage()
        if storage._cdata not in self._allocations:
            allocation = _Allocation(0, self._pass, needs=fused_from)
            self._allocations[storage._cdata] = allocation
            weakref.finalize(storage, self._free, storage._cdata)
            self._resize(allocation, storage.nbytes() if fused_from is None else 0)

    def label(self, tensors: Iterable[Tensor], kind: str) -> None:
        for tensor in tensors:
            self.find(tensor).label = kind

    def label_the_rest(self, kind: str) -> None:
        for allocation in self._allocations.values():
            allocation.label = allocation.label or kind

    def find(self, tensor: Tensor) -> _Allocation:
        self.add(tensor)
        return self._allocations[tensor.untyped_storage()._cdata]

    def spike(self, size: int) -> None:
        """Memory that is taken and given back at once."""
        allocation = _Allocation(0, self._pass, self._pass)
        self._resize(allocation, size)
        self._resize(allocation, 0)

    def resize(self, storage: UntypedStorage, size: int) -> None:
        """How FSDP2 frees and refills gathered weights. It is not an operator."""
        if allocation := self._allocations.get(storage._cdata):
            allocation.label = "gathered weights"
            self._resize(allocation, size)

    def at_peak(self) -> dict[str, int]:
        kinds: dict[str, int] = dict.fromkeys(KINDS, 0)
        for allocation, change in self._changes[: self._changes_at_peak]:
            kinds[allocation.kind] += change
        return kinds

    def _free(self, key: int) -> None:
        allocation = self._allocations.pop(key)
        self._resize(allocation, 0)
        allocation.died, allocation.needs = self._pass, None

    def _resize(self, allocation: _Allocation, size: int) -> None:
        self._changes.append((allocation, size - allocation.size))
        self.live += size - allocation.size
        allocation.size, self.high = size, max(self.high, self.live)
        if self.live > self._peak:
            self._peak, self._changes_at_peak = self.live, len(self._changes)
