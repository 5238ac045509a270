"""Chooses each next token, with the rules of `transformers` in their order."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .base import Model
from .decoding import start_reading


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # greedy
    top_k: int = 0  # no limit
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0

    def continuation(self, model: Model, prompt: list[int], count: int) -> Iterator[int]:
        read = start_reading(model, len(prompt) + count)
        random = torch.Generator().manual_seed(self.seed)
        ids, unread = list(prompt), prompt
        for _ in range(count):
            scores = self.scores(read(unread), ids)
            if self.temperature:
                token = int(scores.softmax(0).multinomial(1, generator=random))
            else:
                token = int(scores.argmax())
            yield token
            ids.append(token)
            unread = [token]

    def scores(self, logits: Tensor, earlier: list[int]) -> Tensor:
        """The logits to draw from. A token that may not be drawn has minus infinity."""
        if (penalty := self.repetition_penalty) != 1:
            seen = torch.tensor(earlier)
            lowered = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
            logits = logits.index_put((seen,), lowered)
        if not self.temperature:
            return logits
        logits = (logits - logits.max()) / self.temperature
        if 0 < self.top_k < len(logits):
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[-1], -torch.inf)
        if self.top_p < 1:
            shares, order = logits.softmax(0).sort(descending=True)
            beyond = order[1:][shares.cumsum(0)[:-1] >= self.top_p]
            logits = logits.index_fill(0, beyond, -torch.inf)
        return logits
