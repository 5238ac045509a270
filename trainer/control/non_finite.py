"""Names the steps that the optimizer skipped on the device, and ends a run that keeps skipping."""

import math
import shlex
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from ...common.errors import UserError
from ..checkpoint.format import CONFIG
from ..reporting.console import log

_MOST_UNREAD = 1000  # steps; bounds the waste of a diverged run that neither logs nor saves
_READ_AT_ONCE = 64  # each copy to the host can cost as much as a small step


class Results:
    """Each step's loss and gradient norm stay on the device until it is waited for anyway."""

    def __init__(self, max_non_finite: int, run_dir: Path) -> None:
        self._limit = max_non_finite
        self._show = f"myelin prepare --config-file {shlex.quote(str(run_dir / CONFIG))}"
        self._in_a_row: list[int] = []
        self._unread: dict[int, Tensor] = {}
        self._latest = (math.nan, math.nan)

    def add(self, step: int, result: Tensor) -> None:
        if len(self._unread) == _MOST_UNREAD:
            self.read()
        self._unread[step] = result

    def read(self) -> tuple[float, float]:
        """Checks every step so far, and returns the last one's values. All ranks see the same."""
        unread, self._unread = self._unread, {}
        for step, (loss, norm) in zip(unread, _to_host(list(unread.values())), strict=True):
            self._latest = loss, norm
            if math.isfinite(loss) and math.isfinite(norm):
                self._in_a_row.clear()
                continue
            log.warning(
                f"Step {step} was skipped, and changed nothing: its loss is {loss:.4g} and its "
                f"gradient norm {norm:.4g}. To see its samples: {self._show} --step {step}"
            )
            self._in_a_row.append(step)
            if len(self._in_a_row) == self._limit:
                first = self._in_a_row[0]
                raise UserError(
                    f"Steps {first} to {step} were not finite, and train.max_non_finite="
                    f"{self._limit} in a row end the run. If their samples are at fault, add "
                    f"train.skip={first}-{step}; if the run diverged, lower optimizer.lr."
                )
        return self._latest


def _to_host(results: list[Tensor]) -> Iterator[list[float]]:
    for start in range(0, len(results), _READ_AT_ONCE):
        some = results[start : start + _READ_AT_ONCE]
        # Padded, because Neuron would compile anew for each number of them.
        padded = some + some[:1] * (_READ_AT_ONCE - len(some))
        yield from torch.stack(padded).tolist()[: len(some)]
