"""A rank's piece of a tensor. Initialisation, optimizers and checkpoints see only these."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Shard:
    tensor: Tensor  # a DTensor or a plain tensor
    shape: torch.Size  # of the whole
    offset: tuple[int, ...]  # of this piece in the whole
    copies: int = 1  # ranks that hold this same piece
    splits: tuple[tuple[str, int], ...] = ()  # mesh axis and tensor dimension of each cut, in order

    @property
    def local(self) -> Tensor:
        return local_part(self.tensor).detach()

    @property
    def region(self) -> tuple[slice, ...]:
        """`whole[shard.region]` is this piece."""
        return tuple(slice(at, at + n) for at, n in zip(self.offset, self.local.shape, strict=True))

    def holding(self, tensor: Tensor) -> "Shard":
        """The same piece of another tensor: a gradient, a moment, a copy on the host."""
        return replace(self, tensor=tensor)

    @staticmethod
    def whole(tensor: Tensor, ranks: int = 1) -> "Shard":
        return Shard(tensor, tensor.shape, (0,) * tensor.dim(), ranks)


def local_part(tensor: Tensor) -> Tensor:
    # By attribute, since importing DTensor adds a second to the start of a single process.
    return getattr(tensor, "_local_tensor", tensor)


def chunk_bounds(length: int, chunks: int, index: int) -> tuple[int, int]:
    """The start and length of `torch.chunk`'s piece, which is how DTensor and FSDP split."""
    full = -(-length // chunks)
    start = min(index * full, length)
    return start, min(full, length - start)


def pad_to(tensor: Tensor, dim: int, length: int) -> Tensor:
    """Collectives need equal pieces."""
    if tensor.shape[dim] == length:
        return tensor
    missing = [*tensor.shape[:dim], length - tensor.shape[dim], *tensor.shape[dim + 1 :]]
    return torch.cat([tensor, tensor.new_zeros(missing)], dim)


def locate(tensor: Tensor, ranks: int) -> Shard:
    """Where this rank's part of `tensor` lies, given that `ranks` ranks hold the tensor."""
    placements = getattr(tensor, "placements", ())
    offset, size = [0] * tensor.dim(), list(tensor.shape)
    splits = []
    for axis in reversed(range(len(placements))):  # FSDP splits what TP has left
        if (dim := getattr(placements[axis], "dim", None)) is not None:
            mesh = tensor.device_mesh  # pyright: ignore[reportAttributeAccessIssue]
            start, size[dim] = chunk_bounds(size[dim], mesh.size(axis), mesh.get_coordinate()[axis])
            offset[dim] += start
            ranks //= mesh.size(axis)
            splits.append((mesh.mesh_dim_names[axis], dim))
    return Shard(tensor, tensor.shape, tuple(offset), ranks, tuple(splits))
