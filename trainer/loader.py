"""Brings this rank's share of each batch to the device, a step ahead of its use."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.samples import PADDING, Samples
from ..parallel.mesh import Mesh
from .step import Share

_OnHost = tuple[list[dict[str, Tensor]], Tensor]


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
        with ThreadPoolExecutor(1, "loader") as pool:
            ready = None
            for batch in batches:
                upcoming = pool.submit(self._read, samples, batch)
                if ready:
                    yield self._to_device(ready.result())
                ready = upcoming
            if ready:
                yield self._to_device(ready.result())

    def _read(self, samples: Samples, batch: range) -> _OnHost:
        own = list(batch[self.mesh.data_rank :: self.mesh.layout.data_ranks])
        own += [PADDING] * (self.micro_batch * self.accumulation - len(own))
        read = samples.read(own)
        tensors = {name: torch.from_numpy(array) for name, array in read.arrays.items()}
        count = torch.tensor(float(read.target_count if self.mesh.leads_its_share else 0))
        micro_batches = [
            {name: rows[start : start + self.micro_batch] for name, rows in tensors.items()}
            for start in range(0, len(own), self.micro_batch)
        ]
        return micro_batches, count

    def _to_device(self, on_host: _OnHost) -> Share:
        def move(tensor: Tensor) -> Tensor:
            # Pinned here: a worker thread would first open a context on device 0.
            source = tensor.pin_memory() if self.pins_memory else tensor
            return source.to(self.mesh.device, non_blocking=self.pins_memory)

        micro_batches, count = on_host
        moved = [{name: move(rows) for name, rows in batch.items()} for batch in micro_batches]
        return Share(moved, move(count))
