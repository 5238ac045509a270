"""Opens the tokenizer and the data of a run."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from ..common.errors import UserError
from ..data.config import DataConfig
from ..data.corpus import is_prepared, open_corpus
from ..data.samples import Data, Limited
from ..data.synthetic import RandomTokens, RandomVectors
from ..data.tokenizer import Tokenizer, load_tokenizer
from .config import Config

if TYPE_CHECKING:  # `prepare` and `submit` come here too, and do not pay for torch
    from ..models.base import Model


def open_tokenizer(config: DataConfig) -> Tokenizer | None:
    return None if config.synthetic or not config.tokenizer else load_tokenizer(config.tokenizer)


def tokens_are_ready(config: Config) -> bool:
    """Whether `myelin prepare` has nothing left to do. Tokenizes nothing."""
    return config.data.synthetic or is_prepared(config.data, _samples_read(config))


def open_text(config: Config, tokenizer: Tokenizer) -> Data:
    data = open_corpus(config.data, tokenizer, config.seed, _samples_read(config))
    if not config.train.epochs:
        return data
    # The last batch is padded, or it would begin one more epoch.
    return replace(data, train=Limited(data.train, _samples_in_epochs(config, data)))


def open_data(config: Config, model: "Model", tokenizer: Tokenizer | None) -> Data:
    from ..models.mlp import Mlp

    data = config.data
    if tokenizer:
        return open_text(config, tokenizer)
    if isinstance(model, Mlp):
        return Data(RandomVectors(model.width, config.seed), "random vectors")
    assert model.vocab_size
    tokens = RandomTokens(model.vocab_size, data.seq_len, config.seed, data.isolate_documents)
    return Data(tokens, "random tokens")


def with_epochs_as_steps(config: Config, data: Data) -> Config:
    train = config.train
    if not train.epochs:
        return config
    steps = math.ceil(_samples_in_epochs(config, data) / train.global_batch)
    return replace(config, train=replace(train, steps=steps))


def _samples_read(config: Config) -> int | None:
    train = config.train
    steps = min(train.steps, train.stop_at or train.steps)
    return None if train.epochs else steps * train.global_batch


def _samples_in_epochs(config: Config, data: Data) -> int:
    if not (config.train.epochs and data.epoch_size):
        raise UserError("train.epochs needs data that ends. Use train.steps.")
    return max(1, round(config.train.epochs * data.epoch_size))
