"""Text as training samples: each source's windows, shuffled, and mixed by weight."""

import logging
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ...common.errors import UserError
from ..cache import key_of
from ..config import DataConfig
from ..hub import HubSource
from ..order import Interleaving, block_around, shuffled, shuffled_in_blocks
from ..samples import Data
from ..shards import Shard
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
        counts = [None] if samples is None else self.mixture.counts(samples)
        held_out = 0 if config.eval_path else config.held_out
        self.shares = [
            _Share(source, encoder, config.seq_len, count, math.ceil(held_out * w / sum(weights)))
            for source, count, w in zip(sources, counts, weights, strict=False)
        ]
        self.stores = [share.store for share in self.shares]
        if config.eval_path:
            self.stores.append(TextStore(sources[-1], encoder))

    def data(self, seed: int) -> Data:
        config, seq_len, shares = self.config, self.config.seq_len, self.shares
        for store in self.stores:
            self._check(store)
        spans = [(share.store.tokens, span) for share in shares for span in share.held_out]
        if config.eval_path:
            spans = [(tokens := self.stores[-1].tokens, range(tokens.size))]
        held_out = Windows(spans, seq_len)

        def window(index: int) -> np.ndarray:
            number, index = self.mixture.locate(index)
            return shares[number].window(index, seed)

        isolating = self.tokenizer if config.isolate_documents else None
        described = [share.describe(with_epochs=len(shares) > 1) for share in shares]
        settings = (_SAMPLING, seed, seq_len, config.isolate_documents, self.mixture.shares)
        return Data(
            Packed(window, seq_len, isolating),
            "; ".join([*described, f"{held_out.token_count:,} held out"]),
            key_of(settings, [share.fingerprint for share in shares]),
            Packed(held_out.read, seq_len, isolating) if held_out.size else None,
            held_out.size,
            shares[0].train.size if len(shares) == 1 and shares[0].store.is_complete else None,
        )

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


class _Share:
    """One source's part in the run: `samples` to train on, if known, and `sequences` held out."""

    def __init__(
        self, source: Source, encoder: Encoder, seq_len: int, samples: int | None, sequences: int
    ) -> None:
        self.seq_len, self.samples, self.sequences = seq_len, samples, sequences
        self.eos, self.streams = encoder.tokenizer.eos, isinstance(source, HubSource)
        windows = math.inf if samples is None else block_around(max(0, samples - 1)).stop
        # Each held-out span costs training its own tokens and one more.
        self.store = TextStore(source, encoder, (windows + sequences) * seq_len + sequences + 1)

    @property
    def _certain(self) -> Sequence[Shard]:
        """A stream's samples must not depend on how much of it is here, so only its head."""
        return self.store.tokens.shards[: 1 if self.streams else None]

    @cached_property
    def held_out(self) -> list[range]:
        region = sum(shard.tokens for shard in self._certain)
        return held_out_spans(self.store.tokens, region, self.sequences, self.seq_len, self.eos)

    @cached_property
    def train(self) -> Windows:
        tokens = self.store.tokens
        edges = [0, *(edge for span in self.held_out for edge in (span.start, span.stop))]
        spans = map(range, edges[::2], [*edges[1::2], tokens.size])
        return Windows([(tokens, span) for span in spans], self.seq_len)

    @property
    def fingerprint(self) -> str:
        spans = [(span.start, span.stop) for span in self.held_out]
        stamp = self.store.source.stamp if self.streams else None
        return key_of([shard.digest for shard in self._certain], spans, stamp)

    def window(self, index: int, seed: int) -> np.ndarray:
        if not self.store.is_complete and block_around(index).stop > self.train.size:
            raise UserError(
                f"Only the tokens that the run uses were taken from {self.store.source.name}, and "
                "this sample lies past them. Raise train.steps or train.stop_at."
            )
        order = shuffled_in_blocks if self.streams else shuffled
        return self.train.read(order(index, self.train.size, seed))

    def describe(self, with_epochs: bool) -> str:
        source = self.store.source
        commit = f" at {source.commit}" if isinstance(source, HubSource) else ""
        text = f"{source.name}{commit}: {self.train.token_count:,} tokens"
        if not self.store.is_complete:
            text += " streamed (under 1 epoch)"
        elif with_epochs and self.samples is not None:
            text += f" ({self.samples / self.train.size:.3g} epochs)"
        if empty := sum(shard.empty_documents for shard in self.store.tokens.shards):
            text += f", {empty:,} empty {'document' if empty == 1 else 'documents'} left out"
        return text
