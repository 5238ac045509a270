"""The order of samples, computed on demand: no table, so any step opens at once."""

import hashlib
import struct
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

_FIRST_BLOCK = 1024  # samples
_MASK = 2**64 - 1


def shuffled(index: int, size: int, seed: int) -> int:
    """Which of `size` samples comes `index`-th. Each epoch holds each once, in its own order."""
    epoch, position = divmod(index, size)
    return _permuted(position, size, _round_keys(seed, epoch))


def shuffled_in_blocks(index: int, size: int, seed: int) -> int:
    """The same, but the first epoch is shuffled block by block, so the data may still grow."""
    if index >= size:
        return shuffled(index, size, seed)
    block = block_around(index)
    length = min(block.stop, size) - block.start
    return block.start + _permuted(index - block.start, length, _round_keys(seed, 0, block.start))


def block_around(index: int) -> range:
    """Blocks widen with the run, yet never reach more than an eighth past `index`."""
    length = max(_FIRST_BLOCK, 1 << max(0, index.bit_length() - 4))
    start = index - index % length
    return range(start, start + length)


class Interleaving:
    """Deals sample indices out to sources. Every stretch of the run has the stated shares."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        # Each source takes its share of the indices that those before it have left.
        self.shares = [(w / sum(exact[i:])).as_integer_ratio() for i, w in enumerate(exact)]

    def locate(self, index: int) -> tuple[int, int]:
        """The source of a sample, and how many samples that source gave before it."""
        for source, (part, whole) in enumerate(self.shares):
            taken = index * part // whole
            if (index + 1) * part // whole > taken:
                return source, taken
            index -= taken
        raise AssertionError("the last source takes all that is left")

    def counts(self, samples: int) -> list[int]:
        """How many of the first `samples` each source gives."""
        counts = []
        for part, whole in self.shares:
            counts.append((samples - sum(counts)) * part // whole)
        return counts


@lru_cache(maxsize=64)
def _round_keys(*seeds: int) -> tuple[int, ...]:
    return struct.unpack("<8Q", hashlib.sha512(repr(seeds).encode()).digest())


def _permuted(position: int, size: int, keys: tuple[int, ...]) -> int:
    """A Feistel network on the next power of two, applied until it lands inside `size`."""
    bits = max(4, (size - 1).bit_length())
    low, high = bits // 2, bits - bits // 2
    while True:
        for key in keys:
            left, right = position >> low, position & ((1 << low) - 1)
            mixed = (right + key) * 0x9E3779B97F4A7C15 & _MASK
            mixed = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 & _MASK
            position = right << high | left ^ mixed >> (64 - high)
        if position < size:
            return position
