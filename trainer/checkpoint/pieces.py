"""Presents a `Shard` to torch's distributed checkpoint (DCP), which does the resharding."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from ...parallel.shards import Shard


@dataclass(frozen=True)
class Piece:
    """Tells DCP's planners which chunk of which tensor this rank has."""

    shard: Shard

    def size(self) -> torch.Size:
        return self.shard.shape

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        local = self.shard.local
        chunk = ChunkStorageMetadata(torch.Size(self.shard.offset), local.shape)
        return [chunk] if local.numel() else []

    def __create_write_items__(self, name: str, _self: object) -> list[WriteItem]:
        properties = TensorProperties(dtype=self.shard.local.dtype)
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shard.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]


class SavePieces(DefaultSavePlanner):
    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[index.fqn].shard.local


class LoadPieces(DefaultLoadPlanner):
    def set_up_planner(
        self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False
    ) -> None:
        # The default would replace every value that is not a tensor with None.
        self.original_state_dict = self.state_dict = state_dict
        self.metadata, self.is_coordinator = metadata, is_coordinator

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[index.fqn].shard.local
