"""The output head and its cross-entropy, a chunk of tokens at a time.

Each chunk's gradient is computed while its logits are at hand, so they are never all held.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class ChunkLoss(nn.Module):
    """The summed loss of some tokens, and its gradients. A negative target counts for nothing.

    `weight` may be the rows of the head from `first_id` on. `merge` then turns the log-sum-exp
    of those rows into that of all, and the loss covers the targets that lie among them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.first_id = 0
        self.merge: Callable[[Tensor], Tensor] | None = None

    def forward(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, with_gradient: bool
    ) -> tuple[Tensor, Tensor | None]:
        logits = (hidden @ weight.T).float()
        column = targets[:, None] - self.first_id
        is_here = (column >= 0) & (column < weight.shape[0])
        index = column.clamp(0, weight.shape[0] - 1).long()
        of_targets = logits.gather(1, index)
        own, probs = _softmax(logits)
        whole = own if self.merge is None else self.merge(own)
        loss = ((whole - of_targets) * is_here).sum()
        if not with_gradient:
            return loss, None
        grad = probs.mul_((own - whole).exp() * (targets[:, None] >= 0))
        if torch.compiler.is_compiling():  # a comparison fuses, where a scatter would not
            ids = torch.arange(weight.shape[0], dtype=column.dtype, device=column.device)
            grad = torch.where(ids == column, grad - 1, grad)
        else:
            grad = grad.scatter_add_(1, index, -is_here.float())
        return loss, grad.to(hidden.dtype)


def _softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp, and its probabilities, which may replace the logits."""
    if torch.compiler.is_compiling():  # one reduction, which the rest fuses with
        log_probs = logits.log_softmax(1)
        return logits[:, :1] - log_probs[:, :1], log_probs.exp()
    largest = logits.amax(1, keepdim=True)  # two maxima cost far less than a second `exp`
    probs = torch.softmax(logits, 1, out=logits)
    return largest - probs.amax(1, keepdim=True).log(), probs


class Head(nn.Module):
    """A tied head owns no weight and is handed the embedding's, so nothing can untie them."""

    def __init__(self, width: int, vocab_size: int, tied: bool, logits_per_chunk: int) -> None:
        super().__init__()
        self.vocab_size, self.logits_per_chunk = vocab_size, logits_per_chunk
        self.weight = None if tied else nn.Parameter(torch.empty(vocab_size, width))
        self.chunk_loss = ChunkLoss()

    def forward(self, hidden: Tensor, targets: Tensor, tied_weight: Tensor | None = None) -> Tensor:
        weight = self.weight if tied_weight is None else tied_weight
        # From the whole vocabulary, so that ranks with uneven shares of it chunk alike.
        count = min(math.ceil(len(hidden) * self.vocab_size / self.logits_per_chunk), len(hidden))
        size = math.ceil(len(hidden) / count)
        loss: Any = _HeadLoss.apply(
            hidden, weight, targets, self.chunk_loss, size, torch.is_grad_enabled()
        )
        return loss


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        chunk_loss: ChunkLoss,
        size: int,
        training: bool,
    ) -> Tensor:
        hidden, weight = hidden.detach(), weight.detach()
        losses, grad_rows, grad_weight = [], [], None
        for rows, row_targets in zip(hidden.split(size), targets.split(size), strict=True):
            loss, grad = chunk_loss(rows, weight, row_targets, training)
            losses.append(loss)
            if training:
                grad_rows.append(grad @ weight)
                if ctx.needs_input_grad[1]:
                    grad_weight = _accumulate(grad_weight, grad.T, rows)
            del grad  # before the next chunk's logits are made
        if training:
            ctx.grads = torch.cat(grad_rows), grad_weight
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        scaled = (None if grad is None else grad.mul_(grad_outputs[0]) for grad in grads)
        return *scaled, None, None, None, None


def _accumulate(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right`, with the sum kept in fp32."""
    if total is None:
        return left @ right
    if left.dtype == torch.float32:
        return total.addmm_(left, right)
    return total.float().add_(left @ right)
