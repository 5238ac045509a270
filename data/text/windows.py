"""Cuts a stream of tokens into sequences, and keeps the held-out ones apart."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from ..config import MOST_HELD_OUT
from ..samples import IGNORE, PADDING, Batch, blank_rows, text_batch
from ..shards import TokenStream
from ..tokenizer import Tokenizer

_MOST_SPANS = 64
_SEQUENCES_A_SPAN = 4


class Windows:
    """Each token of `spans` but the first of each is the target of exactly one window."""

    def __init__(self, spans: Sequence[tuple[TokenStream, range]], seq_len: int) -> None:
        self.spans, self.seq_len = [(tokens, s) for tokens, s in spans if len(s) > 1], seq_len
        self._firsts = [0, *accumulate(len(span[1::seq_len]) for _, span in self.spans)]
        self.size = self._firsts[-1]
        self.token_count = sum(len(span) for _, span in self.spans)

    def read(self, index: int) -> np.ndarray:
        """`seq_len + 1` tokens, or fewer at the end of a span."""
        number = bisect_right(self._firsts, index) - 1
        tokens, span = self.spans[number]
        start = span.start + (index - self._firsts[number]) * self.seq_len
        return tokens.read(start, min(self.seq_len + 1, span.stop - start))


@dataclass(frozen=True)
class Packed:
    """Samples made of windows. `isolating` is the tokenizer, if documents are to be isolated."""

    window: Callable[[int], np.ndarray]
    seq_len: int
    isolating: Tokenizer | None

    def read(self, indices: Sequence[int]) -> Batch:
        inputs, targets, _ = blank_rows(len(indices), self.seq_len)
        for row, index in enumerate(indices):
            if index != PADDING:
                tokens = self.window(index)
                length = len(tokens) - 1
                inputs[row, :length], targets[row, :length] = tokens[:-1], tokens[1:]
        if not self.isolating:
            return text_batch(inputs, targets)
        # A document begins at its BOS. Where it has none, the EOS before it serves as one.
        begins = (inputs == self.isolating.eos) & (targets != IGNORE)
        for bos in self.isolating.prefix:
            is_framed = begins & (targets == bos)
            targets[is_framed] = IGNORE  # it would predict across the boundary
            begins &= ~is_framed
            begins[:, 1:] |= is_framed[:, :-1]
        starts = np.maximum.accumulate(begins * np.arange(self.seq_len, dtype=np.int32), axis=1)
        return text_batch(inputs, targets, starts)


def held_out_spans(
    tokens: TokenStream, region: int, sequences: int, seq_len: int, eos: int
) -> list[range]:
    """Spans spread evenly over the first `region` tokens: whole documents, unless they are long."""
    total = min(sequences * seq_len, int(region * MOST_HELD_OUT))
    if total < 2:
        return []
    count = max(1, min(_MOST_SPANS, total // (_SEQUENCES_A_SPAN * seq_len)))
    length = total // count // seq_len * seq_len or total
    reach = max(length, min(seq_len, region // 4))  # of a small corpus, rather take more than cut
    spans = []
    for number in range(count):
        at = region * (2 * number + 1) // (2 * count) - reach
        ends = at + 1 + np.flatnonzero(tokens.read(at, 2 * reach) == eos)
        start = int(ends[0]) if len(ends) and ends[0] <= at + reach else at
        ends = ends[(ends > start) & (ends <= start + reach)]
        within = ends[ends <= start + length]
        stop = within[-1] if len(within) else ends[0] if len(ends) else start + length
        spans.append(range(start, int(stop)))
    return spans
