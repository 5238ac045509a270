"""What a `step-N/` folder holds. Free of torch.

It is a checkpoint of torch.distributed.checkpoint (DCP), which `dcp.load` opens as it is:

    __R_0.distcp    rank R's chunks, each as `torch.save` writes it
    .metadata       DCP's index. It is a pickle, so Myelin writes it and never reads it

and beside those, what DCP lacks:

    index.jsonl     line R lists rank R's chunks, each with a checksum
    config.yaml     the run's settings
    model.json      the model's shape
    manifest.json   the format, the step, and the checksums of the small files
"""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ...common.errors import UserError

FORMAT = 1
MANIFEST, INDEX, DCP_METADATA = "manifest.json", "index.jsonl", ".metadata"
CONFIG, MODEL = "config.yaml", "model.json"  # as in the run folder
KEEP = "keep"  # a checkpoint that holds a file of this name is never pruned

Checksum = xxhash.xxh3_64


class Damaged(UserError):
    """A checkpoint's files are not what was written."""


class Chunk(NamedTuple):
    """A box out of a tensor, and where its bytes lie in a rank's file."""

    name: str
    dtype: str
    shape: list[int]  # of the whole tensor
    offset: list[int]
    size: list[int]
    start: int
    length: int
    checksum: str


class SavedTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    chunks: list[tuple[str, Chunk]]  # each with the name of its file


class Manifest(NamedTuple):
    step: int
    data_fingerprint: str
    files: dict[str, str]  # checksums, by name

    def encode(self) -> bytes:
        fields = self._asdict()
        return json.dumps({"format": FORMAT, **fields, "checksum": _seal(fields)}).encode()

    @staticmethod
    def decode(content: bytes, folder: Path) -> "Manifest":
        try:
            fields = json.loads(content)
            if (version := fields.pop("format")) > FORMAT:
                raise UserError(
                    f"{folder} has checkpoint format {version}, and this release of Myelin reads "
                    f"up to {FORMAT}. Upgrade Myelin."
                )
            if version == FORMAT and fields.pop("checksum") == _seal(fields):
                return Manifest(**fields)
        except (ValueError, KeyError, TypeError, AttributeError):
            pass
        raise Damaged(f"{folder} is damaged: {MANIFEST} fails its checksum.")


def _seal(fields: dict[str, Any]) -> str:
    return Checksum(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def data_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def parse_index(index: bytes) -> dict[str, SavedTensor]:
    tensors: dict[str, SavedTensor] = {}
    for rank, line in enumerate(index.splitlines()):
        for chunk in map(Chunk._make, json.loads(line)):
            saved = tensors.setdefault(chunk.name, SavedTensor(tuple(chunk.shape), chunk.dtype, []))
            saved.chunks.append((data_file(rank), chunk))
    return tensors


def saved_checkpoints(run_dir: Path) -> dict[int, Path]:
    """By step, oldest first. A folder gets its name only once it is whole."""
    named = ((re.fullmatch(r"step-(\d+)", p.name), p) for p in run_dir.glob("checkpoints/step-*"))
    return dict(sorted((int(match[1]), path) for match, path in named if match))
