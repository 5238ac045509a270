"""Opens the text that a `data` section names, tokenizing it on first use."""

import glob
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from ..common.errors import UserError
from .config import DataConfig
from .samples import IGNORE, PADDING, Batch, Data, text_batch
from .tokenizer import Tokenizer


def open_corpus(config: DataConfig, tokenizer: Tokenizer, seed: int, samples: int | None) -> Data:
    """Every rank calls this. `samples` is how many the run will read, if that is known."""
    assert config.path
    tokens, key = _tokens(config.path, tokenizer)
    held_out = max(len(tokens) // 100, config.seq_len + 1)
    train = Windows(tokens[:-held_out], config.seq_len, seed)
    evaluation = Windows(tokens[-held_out:], config.seq_len, seed)
    description = f"{config.path}: {len(tokens):,} tokens"
    return Data(train, description, key, evaluation, evaluation.size, train.size)


def is_prepared(config: DataConfig, samples: int | None) -> bool:
    return False


class Windows:
    def __init__(self, tokens: np.ndarray, seq_len: int, seed: int) -> None:
        self.tokens, self.seq_len, self.seed = tokens, seq_len, seed
        self.size = (len(tokens) - 1) // seq_len

    def read(self, indices: Sequence[int]) -> Batch:
        inputs = np.zeros((len(indices), self.seq_len), np.int32)
        targets = np.full_like(inputs, IGNORE)
        for row, index in enumerate(indices):
            if index != PADDING:
                epoch, position = divmod(index, self.size)
                order = np.random.default_rng([self.seed, epoch]).permutation(self.size)
                window = self.tokens[order[position] * self.seq_len :][: self.seq_len + 1]
                inputs[row], targets[row] = window[:-1], window[1:]
        return text_batch(inputs, targets)


def _tokens(path: str, tokenizer: Tokenizer) -> tuple[np.ndarray, str]:
    pattern = f"{glob.escape(path)}/**/*" if Path(path).is_dir() else path
    files = sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))  # noqa: PTH207
    if not files:
        raise UserError(f"data.path={path} matches no file. Check the path.")
    stamps = [(file, Path(file).stat().st_size, Path(file).stat().st_mtime_ns) for file in files]
    key = hashlib.sha256(repr((stamps, tokenizer.name)).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("MYELIN_CACHE", Path.home() / ".cache/myelin"))
    cache.mkdir(parents=True, exist_ok=True)
    store = cache / f"{key}.bin"
    with FileLock(store.with_suffix(".lock")):
        if not store.exists():
            from datasets import load_dataset

            rows = load_dataset(
                "text", data_files=files, sample_by="document", split="train", streaming=True
            )
            with store.with_suffix(".part").open("wb") as out:
                for batch in rows.iter(64):
                    for ids in tokenizer.encode(batch["text"]):
                        np.array([*ids, tokenizer.eos], np.int32).tofile(out)
            store.with_suffix(".part").rename(store)
    return np.memmap(store, np.int32, "r"), key
