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
    SavedTensor,
    parse_index,
    saved_checkpoints,
)

_Region = tuple[slice, ...]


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
        return parse_index(self.checked(INDEX))

    def read(self, name: str, region: _Region = ()) -> Tensor:
        """`tensor[region]`, on the host. The slices have no step."""
        saved = self.tensors[name]
        cuts = region + (slice(None),) * (len(saved.shape) - len(region))
        spans = [range(length)[cut] for length, cut in zip(saved.shape, cuts, strict=True)]
        values = torch.empty([len(span) for span in spans], dtype=getattr(torch, saved.dtype))
        self.load({name: Shard(values, torch.Size(saved.shape), tuple(s.start for s in spans))})
        return values

    def load(self, state: Mapping[str, Shard]) -> None:
        """Fills each shard, on its own device and in its own dtype, a chunk at a time."""
        reads: dict[str, list[tuple[Chunk, _Region, Tensor]]] = defaultdict(list)
        for name, shard in state.items():
            for file_name, chunk, region, target in self._plan(name, shard):
                reads[file_name].append((chunk, region, target))
        for file_name, wanted in reads.items():
            with self._open(file_name) as file:
                for chunk, region, target in sorted(wanted, key=lambda read: read[0].start):
                    target.copy_(self._read_chunk(file, chunk)[region])

    def checked(self, name: str) -> bytes:
        """The content of one of the small files."""
        with self._open(name) as file:
            content = file.read()
        if Checksum(content).hexdigest() != self.manifest.files.get(name):
            raise Damaged(f"{self.folder} is damaged: {name} fails its checksum.")
        return content

    def _plan(self, name: str, shard: Shard) -> list[tuple[str, Chunk, _Region, Tensor]]:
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
        for file, chunk in saved.chunks:
            bounds = [
                (max(own.start, at), min(own.stop, at + size))
                for own, at, size in zip(region, chunk.offset, chunk.size, strict=True)
            ]
            if all(start < stop for start, stop in bounds):
                target = local[_within(bounds, shard.offset)]
                reads.append((file, chunk, _within(bounds, chunk.offset), target))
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
        values = torch.empty(chunk.size, dtype=getattr(torch, chunk.dtype))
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


def open_checkpoint(path: str | Path) -> Checkpoint:
    """`path` is a `step-N` folder, or a run folder, which stands for its newest checkpoint."""
    folder = Path(path).expanduser()
    if saved := saved_checkpoints(folder):
        return Checkpoint(saved[max(saved)])
    if (folder / MANIFEST).exists() or (folder / INDEX).exists():
        return Checkpoint(folder)
    if (folder / "status.json").exists():
        raise UserError(f"{path} has no checkpoint yet. Let it train, with checkpoint.every set.")
    raise UserError(f"{path} is not a run folder or a checkpoint. Check the path.")
