"""Holds the FP8 kernel to its reference before a run trusts it.

Triton 3.6's assembler miscompiles plainer forms of it, in a way that only the gradients show.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .casts import reference_make_in_fp8

_ROWS, _WIDTH = 144, 272  # no tile divides them


def examples(device: torch.device | str) -> Iterator[tuple[Any, ...]]:
    """Arguments for every form of the kernel that training compiles."""
    generator = torch.Generator().manual_seed(0)

    def draw(rows: int = _ROWS, width: int = _WIDTH) -> Tensor:
        return (2 * torch.randn(rows, width, generator=generator)).to(device, torch.bfloat16)

    logits, unit = draw(), torch.tensor(2**-7, device=device)  # some values are out of range
    log_sum = logits.float().logsumexp(1, keepdim=True)
    column = torch.arange(_ROWS, dtype=torch.int32, device=device)[:, None]
    log_sum[3], column[3] = torch.inf, -100
    e4m3, e5m2, gate_up = torch.float8_e4m3fn, torch.float8_e5m2, draw(width=2 * _WIDTH)
    yield "join", [draw()], unit, e4m3, True, True
    yield "join", [draw()], unit, e5m2, True, True
    yield "join", [draw().float()], unit, e4m3, True, True
    yield "join", [draw(), draw(16)], unit, e4m3, True, False
    yield "join", [draw(), draw(16)], unit, e4m3, False, True
    yield "swiglu", [gate_up], unit, e4m3, True, True
    yield "swiglu_gradient", [gate_up, draw()], unit, e5m2, True, True
    yield "softmax_gradient", [logits, log_sum, column], unit, e5m2, True, True


def wrongly_made(kernel: Callable[..., Any], device: torch.device | str) -> set[str]:
    """Sigmoid and exp are approximate, so one value in a hundred may round the other way."""
    wrong = set()
    for arguments in examples(device):
        for ours, wanted in zip(kernel(*arguments), reference_make_in_fp8(*arguments), strict=True):
            ours, wanted = ours.float(), wanted.float()
            differing = ~torch.isclose(ours, wanted, 1e-5, 0)
            if differing.sum() > differing.numel() / 100 or not ours.allclose(wanted, 0.25, 2**-9):
                wrong.add(arguments[0])
    return wrong
