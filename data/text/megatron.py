"""Megatron's `.bin` and `.idx` pairs, which are read where they lie."""

import struct

import numpy as np

from ...common.errors import UserError
from ..records import reading
from ..shards import Shard
from ..sources import Extent

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type of id, sequences, documents
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def megatron_shard(extent: Extent) -> Shard:
    file = extent.file
    index = file.with_suffix(".IDX" if file.suffix.isupper() else ".idx")
    if not index.exists():
        raise UserError(f"{file} is read as Megatron's tokens, but {index.name} is not beside it.")
    with reading(index), index.open("rb") as stream:
        try:
            magic, version, code, sequences, _ = _HEADER.unpack(stream.read(_HEADER.size))
            if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _DTYPES:
                raise ValueError("it is not a Megatron index of token ids in the mmap format")
            # A table of int32 lengths follows, and then one of int64 offsets.
            stream.seek(_HEADER.size + 4 * (sequences - 1))
            (last_length,) = struct.unpack("<i", stream.read(4))
            stream.seek(8 * (sequences - 1), 1)
            (last_offset,) = struct.unpack("<q", stream.read(8))
        except struct.error as error:
            raise ValueError("it is cut short") from error
    width = np.dtype(_DTYPES[code]).itemsize
    if (expected := last_offset + last_length * width) != file.stat().st_size:
        raise UserError(
            f"{file} has {file.stat().st_size:,} bytes, but {index.name} describes {expected:,}. "
            "Copy or make the pair again."
        )
    tokens = (extent.stop - extent.start) // width
    return Shard(str(file.absolute()), _DTYPES[code], extent.start, tokens)
