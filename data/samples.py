"""What the trainer asks of a data set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

IGNORE = -100  # a target that adds nothing to the loss
PADDING = -1  # the index of a sample of zero weight


@dataclass(frozen=True)
class Batch:
    """`arrays` are the model's arguments, one row a sample, in the same shapes every time.

    Text has int32 `inputs` and `targets` and, if documents are isolated, `starts`: for each
    token, the position in its row at which its document begins.
    """

    arrays: dict[str, np.ndarray]
    target_count: int


class Samples(Protocol):
    def read(self, indices: Sequence[int]) -> Batch:
        """A pure function of the indices. Step k trains on the k-th run of `global_batch`."""
        ...


@dataclass(frozen=True)
class Data:
    train: Samples
    description: str
    fingerprint: str = ""  # changes whenever a training sample would
    held_out: Samples | None = None
    held_out_size: int = 0
    epoch_size: int | None = None  # samples in one pass over the training data
    chat_template: str | None = None  # that the samples were laid out with


@dataclass(frozen=True)
class Limited:
    """Samples that give only padding from `size` on."""

    samples: Samples
    size: int

    def read(self, indices: Sequence[int]) -> Batch:
        return self.samples.read([index if index < self.size else PADDING for index in indices])


def blank_rows(rows: int, seq_len: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `inputs`, `targets` and `starts` of padding."""
    inputs = np.zeros((rows, seq_len), np.int32)
    return inputs, np.full_like(inputs, IGNORE), np.zeros(inputs.shape, np.int32)


def text_batch(inputs: np.ndarray, targets: np.ndarray, starts: np.ndarray | None = None) -> Batch:
    arrays = {"inputs": inputs, "targets": targets} | ({} if starts is None else {"starts": starts})
    return Batch(arrays, int(np.count_nonzero(targets != IGNORE)))
