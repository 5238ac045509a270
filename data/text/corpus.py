"""Text as training samples: each source's windows, shuffled, and mixed by weight."""

import logging
import math

import numpy as np

from ...common.errors import UserError
from ..cache import key_of
from ..config import DataConfig
from ..hub import HubSource
from ..order import Interleaving, block_around, shuffled, shuffled_in_blocks
from ..samples import Data
from ..sources import Source
from ..tokenizer import Tokenizer
from .encoder import Encoder
from .store import TextStore
from .windows import Packed, Windows, held_out_spans

log = logging.getLogger("myelin")

_SAMPLING = 1  # raise it with any change to which tokens a sample gets


class TextCorpus:
    def __init__(
        self, sources: list[Source], config: DataConfig, tokenizer: Tokenizer, samples: int | None
    ) -> None:
        self.config, self.tokenizer, weights = config, tokenizer, config.weights or [1]
        if samples is None and len(weights) > 1:
            raise UserError("A mixture with data.weights has no epoch. Use train.steps.")
        encoder, self.mixture = Encoder(tokenizer, config), Interleaving(weights)
        for record in filter(None, (source.first() for source in sources)):
            encoder.columns_of(record)  # refuses a wrong one before hours of other work
        # What the run takes of each source: samples to train on, and sequences to hold out.
        self.samples = [math.inf] if samples is None else self.mixture.counts(samples)
        held_out = 0 if config.eval_path else config.held_out
        self.held_out = [math.ceil(held_out * weight / sum(weights)) for weight in weights]
        wanted = map(self._tokens_wanted, self.samples, self.held_out)
        self.stores = [TextStore(source, encoder, next(wanted, math.inf)) for source in sources]

    def data(self, seed: int) -> Data:
        config, seq_len = self.config, self.config.seq_len
        for store in self.stores:
            self._check(store)
        splits = [
            _Split(store, held_out, seq_len, self.tokenizer.eos)
            for store, held_out in zip(self.stores, self.held_out, strict=False)
        ]
        spans = [(split.store.tokens, span) for split in splits for span in split.held_out]
        if config.eval_path:
            spans = [(tokens := self.stores[-1].tokens, range(tokens.size))]
        held_out = Windows(spans, seq_len)

        def window(index: int) -> np.ndarray:
            number, index = self.mixture.locate(index)
            return splits[number].window(index, seed)

        isolating, is_mixture = self.tokenizer if config.isolate_documents else None, splits[1:]
        described = map(_Split.describe, splits, self.samples if is_mixture else [0])
        settings = (_SAMPLING, seed, seq_len, config.isolate_documents, self.mixture.shares)
        return Data(
            Packed(window, seq_len, isolating),
            "; ".join([*described, f"{held_out.token_count:,} held out"]),
            key_of(settings, [split.fingerprint for split in splits]),
            Packed(held_out.read, seq_len, isolating) if held_out.size else None,
            held_out.size,
            splits[0].train.size if self.stores[0].is_complete and not is_mixture else None,
        )

    def _tokens_wanted(self, samples: float, held_out: int) -> float:
        """Each held-out span costs training its own tokens and one more."""
        windows = samples if samples == math.inf else block_around(max(0, int(samples) - 1)).stop
        return (windows + held_out) * self.config.seq_len + held_out + 1

    def _check(self, store: TextStore) -> None:
        tokens, name, tokenizer = store.tokens, store.source.name, self.tokenizer
        if tokens.size < 2:
            raise UserError(f"{name} holds no text. Check the path and data.column.")
        worst = max(tokens.shards, key=lambda shard: shard.largest_id)
        if worst.largest_id >= tokenizer.vocab_size:
            raise UserError(
                f"{worst.file} holds the token id {worst.largest_id:,}, but data.tokenizer="
                f"{tokenizer.name} has only {tokenizer.vocab_size:,}. Name the one that made it."
            )
        if store.is_complete and tokens.read(tokens.size - 1, 1)[0] != tokenizer.eos:
            problem = (
                f"The documents of {name} do not end in the EOS of data.tokenizer="
                f"{tokenizer.name} (id {tokenizer.eos}), so nothing marks where they meet. "
                "Name the tokenizer that made them, or make them again with --append-eod."
            )
            if self.config.isolate_documents:
                raise UserError(problem)
            log.warning(problem)


class _Split:
    """A source's tokens, as windows to train on and spans held out."""

    def __init__(self, store: TextStore, held_out: int, seq_len: int, eos: int) -> None:
        self.store, tokens, streams = store, store.tokens, isinstance(store.source, HubSource)
        # A stream's samples must not depend on how much of it is here: only its head is certain.
        fixed = tokens.shards[:1] if streams else tokens.shards
        region = sum(shard.tokens for shard in fixed)
        self.held_out = held_out_spans(tokens, region, held_out, seq_len, eos)
        bounds = [(span.start, span.stop) for span in self.held_out]
        edges = [0, *(edge for pair in bounds for edge in pair), tokens.size]
        self.train = Windows([(tokens, s) for s in map(range, edges[::2], edges[1::2])], seq_len)
        digests = [shard.digest for shard in fixed]
        self.fingerprint = key_of(digests, bounds, store.source.stamp if streams else None)
        self._order = shuffled_in_blocks if streams else shuffled

    def window(self, index: int, seed: int) -> np.ndarray:
        if not self.store.is_complete and block_around(index).stop > self.train.size:
            raise UserError(
                f"Only the tokens that the run uses were taken from {self.store.source.name}, and "
                "this sample lies past them. Raise train.steps or train.stop_at."
            )
        return self.train.read(self._order(index, self.train.size, seed))

    def describe(self, samples: float) -> str:
        source = self.store.source
        commit = f" at {source.commit}" if isinstance(source, HubSource) else ""
        text = f"{source.name}{commit}: {self.train.token_count:,} tokens"
        if not self.store.is_complete:
            text += " streamed (under 1 epoch)"
        elif samples:
            text += f" ({samples / self.train.size:.3g} epochs)"
        if empty := sum(shard.empty_documents for shard in self.store.tokens.shards):
            text += f", {empty:,} empty {'document' if empty == 1 else 'documents'} left out"
        return text
