"""The output head and its cross-entropy, a chunk of tokens at a time.

Each chunk's gradient is computed while its logits are at hand, so they are never all held.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .kernels.casts import log_sum
from .matmul import GRADIENT, INPUT, PLAIN, Matmul, Operand, multiply


class ChunkLoss(nn.Module):
    """The summed loss of some tokens, and its gradient. A negative target counts for nothing.

    `weight` has the head's rows for `count` tokens from `first_id` on, then padding. If those are
    not all, `merge` turns their log-sum-exp into that of all, and the loss covers the targets
    that lie among them.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self.first_id, self.count, self.is_fused = 0, count, False
        self.merge: Callable[[Tensor], Tensor] | None = None

    def forward(
        self, hidden: Operand, weight: Operand, targets: Tensor, matmul: Matmul | None
    ) -> tuple[Tensor, Operand | None]:
        """Without the `matmul` that is to take the gradient, there is none."""
        logits, column = multiply(hidden, weight.transposed()), targets[:, None] - self.first_id
        is_here, is_counted = (column >= 0) & (column < self.count), targets[:, None] >= 0
        index = column.clamp(0, self.count - 1).long()
        of_targets = logits.gather(1, index).float()
        if self.is_fused:
            own, probs = log_sum(logits, self.count), None
        else:
            own, probs = _softmax(logits.float(), self.count)
        whole = own if self.merge is None else self.merge(own)
        loss = ((whole - of_targets) * is_here).sum()
        if matmul is None:
            return loss, None
        if probs is None:
            parts = logits, torch.where(is_counted, whole, math.inf), column
            return loss, matmul.cast(parts, GRADIENT, making="softmax_gradient")
        grad = probs.mul_((own - whole).exp() * is_counted)
        if torch.compiler.is_compiling():  # a comparison fuses, where a scatter would not
            grad = torch.where(_columns(grad) == column, grad - 1, grad)
        else:
            grad = grad.scatter_add_(1, index, -is_here.float())
        return loss, matmul.cast([grad.to(logits.dtype)], GRADIENT)


def _softmax(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Over `count` columns: each row's log-sum-exp, and probabilities that may replace `logits`."""
    if torch.compiler.is_compiling():  # one reduction, which the rest fuses with
        log_probs = torch.where(_columns(logits) < count, logits, -math.inf).log_softmax(1)
        return logits[:, :1] - log_probs[:, :1], log_probs.exp()
    logits[:, count:] = -math.inf
    largest = logits.amax(1, keepdim=True)  # two maxima cost far less than a second `exp`
    probs = torch.softmax(logits, 1, out=logits)
    return largest - probs.amax(1, keepdim=True).log(), probs


def _columns(matrix: Tensor) -> Tensor:
    return torch.arange(matrix.shape[1], dtype=torch.int32, device=matrix.device)


class Head(nn.Module):
    """A tied head owns no weight and is handed the embedding, so nothing can untie them."""

    def __init__(self, width: int, vocab_size: int, tied: bool, logits_per_chunk: int) -> None:
        super().__init__()
        self.vocab_size, self.logits_per_chunk = vocab_size, logits_per_chunk
        self.weight = None if tied else nn.Parameter(torch.empty(vocab_size, width))
        self.matmul, self.chunk_loss = Matmul(), ChunkLoss(vocab_size)

    def forward(self, hidden: Tensor, targets: Tensor, tied_to: Any = None) -> Any:
        training = torch.is_grad_enabled()
        matmul, weights = self.matmul if training else PLAIN, []
        if matmul.resident is None:
            weight: Any = (tied_to or self).weight
            missing = -len(weight) % matmul.alignment
            weights.append(pad(weight, (0, 0, 0, missing)) if missing else weight)
        # From the whole vocabulary, so that ranks with uneven shares of it chunk alike.
        count = math.ceil(len(hidden) * self.vocab_size / self.logits_per_chunk)
        size = math.ceil(len(hidden) / count / matmul.alignment) * matmul.alignment
        return _HeadLoss.apply(
            self.chunk_loss, matmul, size, training, targets, hidden, matmul.probe, *weights
        )


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        chunk_loss: ChunkLoss,
        matmul: Matmul,
        size: int,
        training: bool,
        targets: Tensor,
        hidden: Tensor,
        probe: Tensor | None,
        *weights: Tensor,
    ) -> Tensor:
        weight = matmul.weight([weight.detach() for weight in weights])
        losses, grad_rows, reports, grad_weight = [], [], [], None
        for rows, row_targets in zip(hidden.detach().split(size), targets.split(size), strict=True):
            rows = matmul.cast([rows], INPUT)
            loss, grad = chunk_loss(rows, weight, row_targets, matmul if training else None)
            losses.append(loss)
            if training:
                grad_rows.append(multiply(grad, weight))
                reports.append(matmul.report(rows, weight, grad))
                if matmul.resident:
                    matmul.resident.add_to_gradient(grad.transposed(), rows)
                elif ctx.needs_input_grad[-1]:
                    grad_weight = _accumulate(grad_weight, grad.transposed(), rows)
            del grad  # before the next chunk's logits are made
        if training:
            ctx.report = None if probe is None else torch.stack(reports).amax(0)
            ctx.grads = torch.cat(grad_rows), *[grad_weight for _ in weights]
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        of_hidden, *of_weight = (g if g is None else g.mul_(grad_outputs[0]) for g in grads)
        return None, None, None, None, None, of_hidden, ctx.report, *of_weight


def _accumulate(total: Tensor | None, left: Operand, right: Operand) -> Tensor:
    """`total + left @ right`, with the sum kept in fp32."""
    if total is None:
        return multiply(left, right)
    if left.rows.dtype == torch.float32:
        return total.addmm_(left.rows, right.rows)
    return total.float().add_(multiply(left, right))
