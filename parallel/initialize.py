"""Initial weights that depend on the seed alone, drawn without any rank building a whole tensor."""

import math
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from ..models.base import Normal
from .shards import Shard

# Part of what a seed means: changing it changes every run's initial weights.
_BLOCK_ELEMENTS = 2**18


def initialize(weights: Mapping[str, Shard], initial: Callable[[str], Normal], seed: int) -> None:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for name, shard in weights.items():
            normal = initial(name)
            if normal.std == 0 or shard.local.numel() == 0:
                shard.local.fill_(normal.mean)
                continue
            rows, *columns = shard.region
            height = max(1, _BLOCK_ELEMENTS // math.prod(shard.shape[1:]))
            first, last = rows.start // height, (rows.stop - 1) // height
            shape = (min(height, shard.shape[0]), *shard.shape[1:])
            draw = partial(_draw, [seed, zlib.crc32(name.encode())], shape, tuple(columns))
            blocks = np.concatenate(list(pool.map(draw, range(first, last + 1))))
            values = blocks[rows.start - first * height : rows.stop - first * height]
            shard.local.copy_(torch.from_numpy(values).mul_(normal.std).add_(normal.mean))


def _draw(
    key: list[int], shape: tuple[int, ...], columns: tuple[slice, ...], block: int
) -> np.ndarray:
    # NumPy, because torch's CPU generator keeps 32 bits of a seed: large models' blocks collide.
    values = np.random.default_rng([*key, block]).standard_normal(shape, np.float32)
    return np.ascontiguousarray(values[:, *columns])
