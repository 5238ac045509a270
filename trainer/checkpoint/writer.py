"""Copies a rank's share of the state to the host, and writes that copy in DCP's format.

`dcp.async_save` cannot serve: it has no checksums, and copies a replica on every rank that has it.
"""

import json
import os
import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from ...parallel.shards import Shard, local_part
from ..world import World
from .format import Checksum, Chunk, parse_index

CHUNK_BYTES = 2**26  # bounds a reader's memory, and what it reads beyond its own shard

_Key = tuple[str, tuple[int, ...]]  # a tensor's name, and a chunk's offset in it


class Snapshot:
    """Host buffers for the chunks that this rank writes. All ranks make one together."""

    def __init__(self, state: Mapping[str, Shard], world: World, pinned: bool) -> None:
        chunks = dict(_chunks(state))
        sizes = {key: chunk.local.nbytes for key, chunk in chunks.items()}
        self._buffers = {
            key: chunks[key].holding(_host_buffer(chunks[key].local, pinned))
            for key in world.ask_main(sizes, _share_out)
        }
        self._pinned = pinned

    @torch.no_grad()
    def take(self, state: Mapping[str, Shard]) -> None:
        """The copy is complete once the device has been synchronized."""
        for (name, _), buffer in self._buffers.items():
            shard, target = state[name], buffer.tensor
            source = local_part(shard.tensor)
            if source.shape != target.shape:
                source = source.narrow(0, buffer.offset[0] - shard.offset[0], len(target))
            target.copy_(source, non_blocking=self._pinned)

    def write(self, path: Path) -> bytes:
        """Returns this rank's line of the index."""
        chunks = []
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for (name, offset), buffer in self._buffers.items():
                values, start, sink = buffer.tensor, file.tell(), _Summing(file)
                sink.save(values)
                dtype = str(values.dtype).removeprefix("torch.")
                box = [*buffer.shape], [*offset], [*values.shape]
                place = start, file.tell() - start, sink.checksum.hexdigest()
                chunks.append(Chunk(name, dtype, *box, *place))
            file.flush()
            os.fsync(file.fileno())
        return json.dumps(chunks, separators=(",", ":")).encode() + b"\n"


def _host_buffer(like: Tensor, pinned: bool) -> Tensor:
    # Zeros, so that the first save does not pay for faulting the pages in.
    return torch.zeros(like.shape, dtype=like.dtype, pin_memory=pinned)


def _chunks(state: Mapping[str, Shard]) -> Iterator[tuple[_Key, Shard]]:
    for name, shard in state.items():
        local = shard.local
        if local.nbytes > CHUNK_BYTES:
            rows = max(1, CHUNK_BYTES // local[0].nbytes)
            for start in range(0, len(local), rows):
                offset = (shard.offset[0] + start, *shard.offset[1:])
                part = replace(shard, tensor=local[start : start + rows], offset=offset)
                yield (name, offset), part
        elif local.numel():
            yield (name, shard.offset), shard


def _share_out(sizes_by_rank: Sequence[Mapping[_Key, int]]) -> list[list[_Key]]:
    """Gives each chunk to the least loaded of the ranks that hold it."""
    holders: dict[_Key, list[int]] = defaultdict(list)
    for rank, sizes in enumerate(sizes_by_rank):
        for key in sizes:
            holders[key].append(rank)
    shares: list[list[_Key]] = [[] for _ in sizes_by_rank]
    loads = [0] * len(shares)
    for key, ranks in sorted(holders.items(), key=lambda item: len(item[1])):
        rank = min(ranks, key=loads.__getitem__)
        shares[rank].append(key)
        loads[rank] += sizes_by_rank[rank][key]
    return shares


class _Summing:
    """A file for `torch.save` that keeps a checksum of what passes through."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.checksum = file, Checksum()
        self._error: OSError | None = None

    def save(self, tensor: Tensor) -> None:
        torch.save(tensor, self)  # pyright: ignore[reportArgumentType]
        if self._error:
            raise self._error

    def write(self, content: bytes) -> int:
        self.checksum.update(content)
        try:
            self.file.write(content)
        except OSError as error:  # raised here, a full disk would become torch's "unexpected pos"
            self._error = error
        return len(content)

    def flush(self) -> None:
        pass


def dcp_metadata(index: bytes) -> bytes:
    """The same index as DCP's `.metadata`, for other tools."""
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo

    tensors, places = {}, {}
    for name, (shape, dtype, chunks) in parse_index(index).items():
        properties = dcp.TensorProperties(getattr(torch, dtype))
        boxes = [dcp.ChunkStorageMetadata(*map(torch.Size, (c.offset, c.size))) for _, c in chunks]
        tensors[name] = dcp.TensorStorageMetadata(properties, torch.Size(shape), boxes)
        for file, c in chunks:
            places[dcp.MetadataIndex(name, c.offset)] = _StorageInfo(file, c.start, c.length)
    paths = {name: (name,) for name in tensors}
    return pickle.dumps(dcp.Metadata(tensors, paths, places, version=CURRENT_DCP_VERSION))
