"""Makes a matmul's operand in one pass. These are the references; Triton's kernels serve CUDA."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from .rounding import dither


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return silu(gate).mul_(up)


def _swiglu_gradient(gate_up: Tensor, grad: Tensor) -> Tensor:
    joined = torch.empty_like(gate_up)
    (gate, up), (of_gate, of_up) = gate_up.chunk(2, dim=1), joined.chunk(2, dim=1)
    torch.ops.aten.silu_backward(torch.mul(grad, up, out=of_gate), gate, grad_input=of_gate)
    torch.ops.aten.silu(gate, out=of_up).mul_(grad)
    return joined


def _softmax_gradient(logits: Tensor, log_sum: Tensor, column: Tensor) -> Tensor:
    is_target = torch.arange(logits.shape[1], device=logits.device) == column
    return (logits - log_sum).clamp(max=0).exp() - is_target.float()  # padding may exceed the sum


_MAKERS = {
    "join": lambda *parts: torch.cat(parts),
    "swiglu": _swiglu,
    "swiglu_gradient": _swiglu_gradient,
    "softmax_gradient": _softmax_gradient,
}


def reference_make(making: str, parts: list[Tensor]) -> Tensor:
    return _MAKERS[making](*(part.float() for part in parts)).to(parts[0].dtype)


def reference_make_in_fp8(
    making: str, parts: list[Tensor], unit: Tensor, dtype: torch.dtype, rows: bool, columns: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The matrix in multiples of `unit`, its transpose, and its largest magnitude.

    `rows` and `columns` ask for the first two. One that is not asked for is empty.
    """
    matrix, limit = _MAKERS[making](*(part.float() for part in parts)), torch.finfo(dtype).max
    if making == "softmax_gradient":
        # Early in training all tokens have like probabilities. Were they rounded alike, the error
        # would outweigh the gradient, and AdamW would follow it into a loss spike.
        matrix = dither(matrix, target=parts[2])
    small = (matrix / unit).clamp(-limit, limit).to(dtype)
    return (
        small.contiguous() if rows else small.new_empty(0, 0),
        small.T.contiguous() if columns else small.new_empty(0, 0),
        matrix.abs().amax(),
    )


def reference_log_sum(logits: Tensor, count: int) -> Tensor:
    """Each row's log-sum-exp over its first `count` columns."""
    return logits[:, :count].float().logsumexp(1, keepdim=True)


def _operator(name: str, reference: Callable[..., Any]) -> torch.library.CustomOpDef:
    operator = torch.library.custom_op(f"myelin::{name}", reference, mutates_args=())
    operator.register_fake(reference)
    torch.library.impl(f"myelin::{name}", "cpu", reference)  # directly, or it imports the compiler
    return operator


make = _operator("make", reference_make)
make_in_fp8 = _operator("make_in_fp8", reference_make_in_fp8)
log_sum = _operator("log_sum", reference_log_sum)
