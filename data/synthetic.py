"""Random samples, for timing a model without a corpus."""

from collections.abc import Sequence

import numpy as np

from .samples import PADDING, Batch, blank_rows, text_batch


class RandomTokens:
    def __init__(self, vocab_size: int, seq_len: int, seed: int, isolate_documents: bool) -> None:
        self.vocab_size, self.seq_len, self.seed = vocab_size, seq_len, seed
        self.isolate_documents = isolate_documents

    def read(self, indices: Sequence[int]) -> Batch:
        inputs, targets, starts = blank_rows(len(indices), self.seq_len)
        for row, index in enumerate(indices):
            if index != PADDING:
                random = np.random.default_rng([self.seed, index])
                tokens = random.integers(self.vocab_size, size=self.seq_len + 1)
                inputs[row], targets[row] = tokens[:-1], tokens[1:]
                for start in np.sort(random.integers(self.seq_len, size=3)):
                    starts[row, start:] = start
        return text_batch(inputs, targets, starts if self.isolate_documents else None)


class RandomVectors:
    """Regression pairs from a small pool: drawing new ones would take as long as an MLP's step."""

    POOL = 256

    def __init__(self, width: int, seed: int) -> None:
        random = np.random.default_rng(seed)
        self.inputs, self.targets = random.standard_normal((2, self.POOL, width), np.float32)

    def read(self, indices: Sequence[int]) -> Batch:
        rows = np.asarray(indices)
        real = rows != PADDING
        arrays = {
            "inputs": self.inputs[rows % self.POOL],
            "targets": self.targets[rows % self.POOL],
            "weights": real.astype(np.float32),
        }
        return Batch(arrays, int(real.sum()))
