"""Opens the text that a `data` section names, tokenizing it on first use."""

import logging
import math
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate, combinations

import numpy as np

from ..common.errors import UserError
from .cache import key_of
from .chat.conversations import chat_is_prepared, open_chat
from .chat.records import is_chat
from .config import DataConfig
from .documents import Encoder
from .hub import HubSource
from .order import Interleaving, block_around, shuffled, shuffled_in_blocks
from .packing import Packed, Windows, held_out_spans, spans_around
from .samples import Data
from .sources import FileSource, Source, find_source
from .store import Store, Stored
from .tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger("myelin")

_SAMPLING = 1  # raise it with any change to which tokens a sample gets


@dataclass(frozen=True)
class _Share:
    """One source's place in the run."""

    source: Source
    samples: int | None  # that the run takes of it, if that is known
    held_out: int  # sequences

    def store(self, encoder: Encoder, seq_len: int) -> Store:
        if self.samples is None:
            return Store(self.source, encoder)
        # Each held-out span costs training its own tokens and one more.
        windows = block_around(max(0, self.samples - 1)).stop + self.held_out
        return Store(self.source, encoder, windows * seq_len + self.held_out + 1)


def open_corpus(config: DataConfig, tokenizer: Tokenizer, seed: int, samples: int | None) -> Data:
    """Every rank calls this. `samples` is how many the run will read, if that is known."""
    shares, evaluation = _find_sources(config, samples)
    if _holds_chat(shares[0].source, config):
        return open_chat(_in_order(shares, evaluation), config, tokenizer, seed)
    encoder = Encoder(tokenizer, config)
    for source in _in_order(shares, evaluation):
        if record := source.first():
            encoder.columns_of(record)  # refuses a wrong one before hours of other work

    def prepared(store: Store) -> Stored:
        return _checked(store.prepare(), store.source, tokenizer, config)

    held_out = []
    if evaluation:
        tokens = prepared(Store(evaluation, encoder)).tokens
        held_out = [Windows(tokens, [range(tokens.size)], config.seq_len)]
    parts = [
        _Split(share, prepared(share.store(encoder, config.seq_len)), config, tokenizer.eos, seed)
        for share in shares
    ]
    if evaluation and any(_digests(held_out[0]) & _digests(part.train) for part in parts):
        raise UserError(f"data.eval_path={evaluation.name} is a copy of text in data.path.")
    held_out = held_out or [part.held_out for part in parts]
    firsts = [0, *accumulate(windows.size for windows in held_out)]
    mixture = Interleaving(config.weights or [1])

    def training_window(index: int) -> np.ndarray:
        number, index = mixture.locate(index)
        return parts[number].window(index)

    def held_out_window(index: int) -> np.ndarray:
        number = bisect_right(firsts, index) - 1
        return held_out[number][index - firsts[number]]

    isolating = tokenizer if config.isolate_documents else None
    described = [part.describe(with_epochs=len(parts) > 1) for part in parts]
    described.append(f"{sum(windows.token_count for windows in held_out):,} held out")
    settings = (_SAMPLING, seed, config.seq_len, config.isolate_documents, mixture.shares)
    return Data(
        Packed(training_window, config.seq_len, isolating),
        "; ".join(described),
        key_of(settings, [part.fingerprint for part in parts]),
        Packed(held_out_window, config.seq_len, isolating) if firsts[-1] else None,
        firsts[-1],
        parts[0].train.size if len(parts) == 1 and parts[0].is_complete else None,
    )


def is_prepared(config: DataConfig, samples: int | None) -> bool:
    """Whether `open_corpus` would find its tokens. Asks the Hub for no data set."""
    shares, evaluation = _find_sources(config, samples)
    shares += [_Share(evaluation, None, 0)] if evaluation else []
    if any(isinstance(s.source, HubSource) and not s.source.is_pinned for s in shares):
        return False
    assert config.tokenizer
    tokenizer = load_tokenizer(config.tokenizer)
    if _holds_chat(shares[0].source, config):
        return chat_is_prepared([share.source for share in shares], config, tokenizer)
    encoder = Encoder(tokenizer, config)
    return all(share.store(encoder, config.seq_len).find() for share in shares)


class _Split:
    """A source's tokens, as windows to train on and windows held out."""

    def __init__(
        self, share: _Share, stored: Stored, config: DataConfig, eos: int, seed: int
    ) -> None:
        self.share, self.is_complete, self.seed = share, stored.is_complete, seed
        tokens, streams = stored.tokens, isinstance(share.source, HubSource)
        # A stream's samples must not depend on how much of it is here: only its head is certain.
        fixed = tokens.shards[:1] if streams else tokens.shards
        region = sum(shard.tokens for shard in fixed)
        spans = held_out_spans(tokens, region, share.held_out, config.seq_len, eos)
        self.held_out = Windows(tokens, spans, config.seq_len)
        self.train = Windows(tokens, spans_around(spans, tokens.size), config.seq_len)
        self.fingerprint = key_of(
            [shard.digest for shard in fixed],
            [(span.start, span.stop) for span in spans],
            share.source.stamp if streams else None,
        )
        self._order = shuffled_in_blocks if streams else shuffled

    def window(self, index: int) -> np.ndarray:
        if not self.is_complete and block_around(index).stop > self.train.size:
            raise UserError(
                f"Only the tokens that the run uses were taken from {self.share.source.name}, and "
                "this sample lies past them. Raise train.steps or train.stop_at."
            )
        return self.train[self._order(index, self.train.size, self.seed)]

    def describe(self, with_epochs: bool) -> str:
        source = self.share.source
        commit = f" at {source.commit}" if isinstance(source, HubSource) else ""
        text = f"{source.name}{commit}: {self.train.token_count:,} tokens"
        if not self.is_complete:
            text += " streamed (under 1 epoch)"
        elif with_epochs and self.share.samples is not None:
            text += f" ({self.share.samples / self.train.size:.3g} epochs)"
        if empty := sum(shard.empty_documents for shard in self.train.tokens.shards):
            text += f", {empty:,} empty {'document' if empty == 1 else 'documents'} left out"
        return text


def _in_order(shares: list[_Share], evaluation: Source | None) -> list[Source]:
    return [share.source for share in shares] + ([evaluation] if evaluation else [])


def _holds_chat(source: Source, config: DataConfig) -> bool:
    record = None if config.column else source.first()
    return record is not None and is_chat(record.fields)


def _find_sources(config: DataConfig, samples: int | None) -> tuple[list[_Share], Source | None]:
    groups = [[path] for path in config.paths] if config.weights else [config.paths]
    sources = [find_source(paths, "data.path") for paths in groups]
    if samples is None and len(sources) > 1:
        raise UserError("A mixture with data.weights has no epoch. Use train.steps.")
    _check_disjoint(sources)
    evaluation = find_source([config.eval_path], "data.eval_path") if config.eval_path else None
    if evaluation:
        sources = [_apart_from(source, evaluation) for source in sources]
    weights = config.weights or [1]
    counts = [None] if samples is None else Interleaving(weights).counts(samples)
    held_out = 0 if evaluation else config.held_out
    return [
        _Share(source, count, math.ceil(held_out * weight / sum(weights)))
        for source, count, weight in zip(sources, counts, weights, strict=True)
    ], evaluation


def _check_disjoint(sources: list[Source]) -> None:
    """Or one source would train on what another holds out."""
    for one, other in combinations(sources, 2):
        if one.members & other.members:
            raise UserError(
                f"data.path has {one.name} and {other.name}, which overlap. Name each text once, "
                "and give it a larger weight."
            )


def _digests(windows: Windows) -> set[str]:
    return {shard.digest for shard in windows.tokens.shards if shard.digest and shard.tokens}


def _apart_from(source: Source, evaluation: Source) -> Source:
    """A folder may hold the evaluation files too."""
    if isinstance(source, FileSource) and isinstance(evaluation, FileSource):
        source = source.without(evaluation.files)
    if source.members <= evaluation.members:
        raise UserError(
            f"data.eval_path={evaluation.name} holds all of data.path={source.name}. "
            "Leave it out, and a part of data.path is held out."
        )
    return source


def _checked(stored: Stored, source: Source, tokenizer: Tokenizer, config: DataConfig) -> Stored:
    tokens = stored.tokens
    if tokens.size < 2:
        raise UserError(f"{source.name} holds no text. Check the path and data.column.")
    worst = max(tokens.shards, key=lambda shard: shard.largest_id)
    if worst.largest_id >= tokenizer.vocab_size:
        raise UserError(
            f"{worst.file} holds the token id {worst.largest_id:,}, but data.tokenizer="
            f"{tokenizer.name} has only {tokenizer.vocab_size:,}. Name the tokenizer that made it."
        )
    if stored.is_complete and tokens.read(tokens.size - 1, 1)[0] != tokenizer.eos:
        problem = (
            f"The documents of {source.name} do not end in the EOS of data.tokenizer="
            f"{tokenizer.name} (id {tokenizer.eos}), so nothing marks where they meet. "
            "Name the tokenizer that made them, or make them again with --append-eod."
        )
        if config.isolate_documents:
            raise UserError(problem)
        log.warning(problem)
    return stored
