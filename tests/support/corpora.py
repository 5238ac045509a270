"""Small corpora, and ways to read back what a run would see of them."""

import json
import random
from pathlib import Path

import numpy as np

from myelin.data.config import DataConfig
from myelin.data.corpus import open_corpus
from myelin.data.samples import IGNORE
from myelin.data.sources import find_source
from myelin.data.text.encoder import Encoder
from myelin.data.text.store import TextStore
from myelin.data.tokenizer import load_tokenizer

BOS, EOS = 256, 257
WORDS = ["the", "cat", "naïve", "東京", "ran", "x = 1;\n", "42", "it's", "\n\n", "  ", "привет."]


def documents(count, words=20, seed=0):
    """Each begins with its own number, so no two are alike."""
    draw = random.Random(seed)
    return [
        f"<{seed}.{number}> " + " ".join(draw.choices(WORDS, k=draw.randint(1, 2 * words)))
        for number in range(count)
    ]


def write_lines(path, texts, column="text"):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = (json.dumps({column: text}, ensure_ascii=False) + "\n" for text in texts)
    path.write_text("".join(rows), encoding="utf-8")
    return str(path)


def framed(texts):
    """What the `bytes` tokenizer must make of them."""
    return [token for text in texts for token in (BOS, *text.encode(), EOS)]


def stored(path, tokenizer="bytes", **settings):
    """Every token of a source, in order."""
    encoder = Encoder(load_tokenizer(str(tokenizer)), DataConfig(**settings))
    tokens = TextStore(find_source([str(path)], "data.path"), encoder).prepare().tokens
    return tokens.read(0, tokens.size).tolist() if tokens.size else []


def opened(path, samples=100, seed=0, tokenizer="bytes", seq_len=16, **settings):
    config = DataConfig(path=path, tokenizer=str(tokenizer), seq_len=seq_len, **settings)
    config.check()
    return open_corpus(config, load_tokenizer(config.tokenizer), seed, samples)


def targets(samples, indices):
    """Without padding, row after row."""
    rows = samples.read(indices).arrays["targets"]
    return rows[rows != IGNORE].tolist()


def write_megatron(prefix, rows, dtype=np.int32):
    """The layout of Megatron-LM's `IndexedDatasetBuilder`."""
    lengths = np.array([len(row) for row in rows], np.int32)
    pointers = (np.cumsum(lengths, dtype=np.int64) - lengths) * np.dtype(dtype).itemsize
    code = {np.int32: 4, np.int64: 5, np.uint16: 8}[dtype]
    header = b"MMIDIDX\0\0" + np.uint64(1).tobytes() + bytes([code])
    header += np.array([len(rows), len(rows) + 1], np.uint64).tobytes()
    tables = [lengths, pointers, np.arange(len(rows) + 1, dtype=np.int64)]
    Path(f"{prefix}.idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    np.concatenate(rows).astype(dtype).tofile(f"{prefix}.bin")
    return str(prefix)


def write_word_tokenizer(folder, size):
    """The word `w7` is token 7. The last token ends a document, and there is no BOS."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    backend = Tokenizer(models.WordLevel({f"w{i}": i for i in range(size - 1)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["</s>"])
    Path(folder).mkdir(exist_ok=True)
    backend.save(f"{folder}/tokenizer.json")
    return f"{folder}/tokenizer.json"
