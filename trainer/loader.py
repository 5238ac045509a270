"""Brings this rank's share of each batch to the device, ahead of its use."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ..data.samples import PADDING, Batch, Samples
from ..parallel.mesh import Mesh
from .step import Share

# Small batches travel together: waking a thread and starting a copy can outlast a small step.
_BYTES_AT_ONCE, _STEPS_AT_ONCE = 2**22, 32


@dataclass(frozen=True)
class Loader:
    mesh: Mesh
    micro_batch: int
    accumulation: int
    pins_memory: bool

    @property
    def capacity(self) -> int:
        """The samples of a batch, with its padding, over all ranks."""
        return self.micro_batch * self.accumulation * self.mesh.layout.data_ranks

    def shares(self, samples: Samples, batches: Iterable[range]) -> Iterator[Share]:
        """One share for each range of sample indices."""
        remaining = iter(batches)
        with ThreadPoolExecutor(1, "loader") as pool:
            upcoming = pool.submit(self._read_some, samples, remaining)
            while ready := upcoming.result():
                upcoming = pool.submit(self._read_some, samples, remaining)
                yield from self._to_device(ready)

    def _read_some(self, samples: Samples, batches: Iterator[range]) -> list[Batch]:
        read, size = [], 0
        for batch in islice(batches, _STEPS_AT_ONCE):
            own = list(batch[self.mesh.data_rank :: self.mesh.layout.data_ranks])
            own += [PADDING] * (self.micro_batch * self.accumulation - len(own))
            read.append(samples.read(own))
            size += sum(array.nbytes for array in read[-1].arrays.values())
            if size >= _BYTES_AT_ONCE:
                break
        return read

    def _to_device(self, batches: list[Batch]) -> Iterator[Share]:
        names, columns = list(batches[0].arrays), []
        for name in names:
            rows = np.concatenate([batch.arrays[name] for batch in batches])
            columns.append(self._move_each(rows.reshape(-1, self.micro_batch, *rows.shape[1:])))
        micro_batches = (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
        counts = np.array([batch.target_count for batch in batches], np.float32)
        for count in self._move_each(counts * self.mesh.leads_its_share):
            yield Share(list(islice(micro_batches, self.accumulation)), count)

    def _move_each(self, stacked: np.ndarray) -> Iterable[Tensor]:
        tensor, device = torch.from_numpy(stacked), self.mesh.device
        if self.pins_memory:  # here, since a worker thread would first open a context on device 0
            return tensor.pin_memory().to(device, non_blocking=True).unbind()
        # One by one: Neuron may compile a graph for each offset into a larger tensor.
        return (piece.to(device) for piece in tensor.unbind())
