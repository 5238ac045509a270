"""Reads any part of a checkpoint, cut in any way, in one process.

`dcp.load` cannot serve: it unpickles `.metadata`, and takes a flipped bit for data.
"""

import io
import math
import struct
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from ...common.errors import UserError
from ...parallel.shards import Shard
from ..config import Config
from ..settings.compose import load as load_config
from .format import (
    CONFIG,
    INDEX,
    MANIFEST,
    Checksum,
    Chunk,
    Damaged,
    Manifest,
    data_file,
    parse_index,
    saved_checkpoints,
)

_Region = tuple[slice, ...]


@dataclass(frozen=True)
class SavedTensor:
    shape: torch.Size
    dtype: torch.dtype
    chunks: list[tuple[int, Chunk]] = field(default_factory=list, repr=False)


class Checkpoint:
    """One `step-N/` folder. Every byte is checked before it is used."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with self._open(MANIFEST) as file:
            self.manifest = Manifest.decode(file.read(), folder)
        self.step = self.manifest.step

    @cached_property
    def config(self) -> Config:
        self.checked(CONFIG)
        return load_config(self.folder / CONFIG)

    @cached_property
    def tensors(self) -> dict[str, SavedTensor]:
        """`model.NAME` for each trainable weight, then `optimizer.*` and `random.*`."""
        tensors: dict[str, SavedTensor] = {}
        for rank, chunk in parse_index(self.checked(INDEX)):
            if chunk.name not in tensors:
                dtype = getattr(torch, chunk.dtype)
                tensors[chunk.name] = SavedTensor(torch.Size(chunk.shape), dtype)
            tensors[chunk.name].chunks.append((rank, chunk))
        return tensors

    def read(self, name: str, region: _Region = ()) -> Tensor:
        """`tensor[region]`, on the host. The slices have no step."""
        saved = self.tensors[name]
        cuts = region + (slice(None),) * (len(saved.shape) - len(region))
        spans = [range(length)[cut] for length, cut in zip(saved.shape, cuts, strict=True)]
        values = torch.empty([len(span) for span in spans], dtype=saved.dtype)
        self.load({name: Shard(values, saved.shape, tuple(span.start for span in spans))})
        return values

    def load(self, state: Mapping[str, Shard]) -> None:
        """Fills each shard, on its own device and in its own dtype, a chunk at a time."""
        reads: dict[int, list[tuple[Chunk, _Region, Tensor]]] = defaultdict(list)
        for name, shard in state.items():
            for rank, chunk, region, target in self._plan(name, shard):
                reads[rank].append((chunk, region, target))
        for rank, wanted in reads.items():
            with self._open(data_file(rank)) as file:
                for chunk, region, target in sorted(wanted, key=lambda read: read[0].start):
                    target.copy_(self._read_chunk(file, chunk)[region])

    def checked(self, name: str) -> bytes:
        """The content of one of the small files."""
        with self._open(name) as file:
            content = file.read()
        if Checksum(content).hexdigest() != self.manifest.files.get(name):
            raise Damaged(f"{self.folder} is damaged: {name} fails its checksum.")
        return content

    def _plan(self, name: str, shard: Shard) -> list[tuple[int, Chunk, _Region, Tensor]]:
        """Each chunk that overlaps `shard`: its file, the overlap, and where that goes."""
        saved, local = self.tensors.get(name), shard.local
        if not math.prod(shard.shape):
            return []
        if not saved or saved.shape != shard.shape:
            held = f"has shape {list(saved.shape)}" if saved else "is not"
            raise UserError(
                f"{name} {held} in {self.folder}, but this model needs it with shape "
                f"{list(shard.shape)}. Use the model that the checkpoint was saved from."
            )
        reads, region = [], shard.region
        for rank, chunk in saved.chunks:
            bounds = [
                (max(own.start, at), min(own.stop, at + size))
                for own, at, size in zip(region, chunk.offset, chunk.size, strict=True)
            ]
            if all(start < stop for start, stop in bounds):
                target = local[_within(bounds, shard.offset)]
                reads.append((rank, chunk, _within(bounds, chunk.offset), target))
        if sum(target.numel() for *_, target in reads) != local.numel():
            raise Damaged(f"{self.folder} is damaged: its chunks do not add up to {name}.")
        return reads

    def _read_chunk(self, file: BinaryIO, chunk: Chunk) -> Tensor:
        file.seek(chunk.start)
        archive = file.read(chunk.length)
        where = f"{self.folder} is damaged: {chunk.name} in {Path(file.name).name}"
        if len(archive) < chunk.length:
            raise Damaged(f"{where} is cut short.")
        if Checksum(archive).hexdigest() != chunk.checksum:
            raise Damaged(f"{where} fails its checksum.")
        values = torch.empty(chunk.size, dtype=self.tensors[chunk.name].dtype)
        values.view(-1).view(torch.uint8).numpy().data[:] = _payload(archive)
        return values

    @contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        try:
            with (self.folder / name).open("rb") as file:
                yield file
        except (FileNotFoundError, NotADirectoryError):
            if not self.folder.exists():
                raise Damaged(f"{self.folder} is gone. Its run may have just pruned it.") from None
            raise Damaged(f"{self.folder} is damaged: {name} is missing.") from None
        except PermissionError:
            raise UserError(f"{self.folder / name} cannot be read. Check its owner.") from None


def _within(bounds: Sequence[tuple[int, int]], origin: Sequence[int]) -> _Region:
    return tuple(slice(a - at, b - at) for (a, b), at in zip(bounds, origin, strict=True))


def _payload(archive: bytes) -> memoryview:
    """The values in what `torch.save` wrote: one uncompressed entry of a zip, beside a pickle."""
    entry = zipfile.ZipFile(io.BytesIO(archive)).getinfo("archive/data/0")
    name_length, extra_length = struct.unpack_from("<HH", archive, entry.header_offset + 26)
    start = entry.header_offset + 30 + name_length + extra_length
    return memoryview(archive)[start : start + entry.file_size]


def is_run(path: str | Path) -> bool:
    """Whether `path` is one of our run folders or checkpoints, rather than some other model."""
    folder = Path(path).expanduser()
    return (folder / CONFIG).is_file() and any(
        (folder / name).exists() for name in (MANIFEST, "status.json", "checkpoints")
    )


def open_checkpoint(path: str | Path) -> Checkpoint:
    """`path` is a `step-N` folder, or a run folder, which stands for its newest checkpoint."""
    folder = Path(path).expanduser()
    if saved := saved_checkpoints(folder):
        return Checkpoint(saved[max(saved)])
    if (folder / MANIFEST).exists() or (folder / INDEX).exists():
        return Checkpoint(folder)
    if is_run(folder):
        raise UserError(f"{path} has no checkpoint yet. Let it train, with checkpoint.every set.")
    raise UserError(f"{path} is not a run folder or a checkpoint. Check the path.")
