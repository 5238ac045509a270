"""Records a whole step once and replays it, so that launching kernels costs next to nothing."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .backends.base import Backend

if TYPE_CHECKING:
    from .step import Share

_LIVE_STEPS = 2  # compilation and lazy allocation must be over before recording


class Replay:
    """Works for any step, because every step is static. Only the batch and the rate change."""

    def __init__(self, step: Callable[..., Tensor], backend: Backend) -> None:
        self.step, self.backend, self.calls = step, backend, 0

    def __call__(self, share: "Share", lr: float) -> Tensor:
        self.calls += 1
        if self.calls == 1:
            self.share, self.lr = share.clone(), torch.zeros((), device=share.target_count.device)
        torch._foreach_copy_(self.share.tensors(), share.tensors())
        self.lr.fill_(lr)
        if self.calls <= _LIVE_STEPS:
            return self.backend.rehearse(self._run)
        if self.calls == _LIVE_STEPS + 1:
            self.replay, self.result = self.backend.record(self._run)
        self.replay()
        return self.result.clone()

    def _run(self) -> Tensor:
        return self.step(self.share, self.lr)
