"""Opens the tokenizer and the data of a run."""

import math
from dataclasses import replace

from ..common.errors import UserError
from ..data.config import DataConfig
from ..data.samples import Data
from ..data.synthetic import RandomTokens, RandomVectors
from ..data.tokenizer import Tokenizer, load_tokenizer
from ..models.base import Model
from ..models.mlp import Mlp
from .config import Config


def open_tokenizer(config: DataConfig) -> Tokenizer | None:
    return None if config.synthetic or not config.tokenizer else load_tokenizer(config.tokenizer)


def open_data(config: Config, model: Model, tokenizer: Tokenizer | None) -> Data:
    data = config.data
    if tokenizer:
        from ..data.corpus import open_corpus

        samples = None if config.train.epochs else config.train.steps * config.train.global_batch
        return open_corpus(data, tokenizer, config.seed, samples)
    if isinstance(model, Mlp):
        return Data(RandomVectors(model.width, config.seed), "random vectors")
    assert model.vocab_size
    tokens = RandomTokens(model.vocab_size, data.seq_len, config.seed, data.isolate_documents)
    return Data(tokens, "random tokens")


def with_epochs_as_steps(config: Config, data: Data) -> Config:
    train = config.train
    if not train.epochs:
        return config
    if not data.epoch_size:
        raise UserError("train.epochs needs data that ends. Use train.steps.")
    steps = math.ceil(train.epochs * data.epoch_size / train.global_batch)
    return replace(config, train=replace(train, steps=steps))
