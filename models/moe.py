"""A sparse mixture of experts with static shapes, in which no token is dropped."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from .kernels import grouped
from .kernels.choice import Kernels
from .shape import Shape


class Experts(nn.Module):
    """Stacked SwiGLU layers. It may hold only the experts from `first` on, and ignores the rest."""

    width_dims = {"gate_proj": 1, "up_proj": 1, "down_proj": 2}  # what tensor parallelism splits

    def __init__(self, count: int, width: int, expert_width: int, kernels: Kernels) -> None:
        super().__init__()
        self.count, self.first = count, 0
        self.has_native_kernel = kernels.has_grouped_matmul
        self.gate_proj = nn.Parameter(torch.empty(count, expert_width, width))
        self.up_proj = nn.Parameter(torch.empty(count, expert_width, width))
        self.down_proj = nn.Parameter(torch.empty(count, width, expert_width))

    def forward(self, x: Tensor, chosen: Tensor, scores: Tensor) -> Tensor:
        """`chosen` and `scores` are [tokens, active]: each token's experts and their weights."""
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        if self.has_native_kernel and grouped.native_matmul_applies(gate):
            matmul, block = grouped.native_matmul, grouped.NATIVE_BLOCK
        else:
            matmul, block = grouped.blockwise_matmul, grouped.block_size(chosen.numel(), self.count)
        slots, is_held, tokens, ends = _dispatch(chosen - self.first, len(gate), block)

        rows = pad(x, (0, 0, 0, 1)).index_select(
            0, tokens
        )  # the extra token, of zeros, pads blocks
        hidden = silu(matmul(rows, gate, ends, block)) * matmul(rows, up, ends, block)
        outputs = matmul(hidden, down, ends, block).index_select(0, slots.flatten())
        weights = (scores * is_held).to(x.dtype)
        return (weights[:, None] @ outputs.unflatten(0, slots.shape)).squeeze(1)


def _dispatch(chosen: Tensor, experts: int, block: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gives every choice a row, grouped by expert, in a buffer that fits any routing.

    Returns each choice's row (0 if its expert is not held), whether it is held, each row's token,
    and each expert's end. Counting replaces sorting, which Trainium would do on the host.
    """
    count, active = chosen.shape
    options: dict[str, Any] = {"dtype": torch.int32, "device": chosen.device}
    is_held = (chosen >= 0) & (chosen < experts)
    is_sent = (chosen[..., None] == torch.arange(experts, **options)).any(1)
    sent_so_far = is_sent.cumsum(0, dtype=torch.int32)
    sizes = (sent_so_far[-1] // block + 1) * block  # never empty, so that row 0 is always defined
    ends = sizes.cumsum(0, dtype=torch.int32)
    slots = (ends - sizes + sent_so_far - 1).gather(1, chosen.clamp(0, experts - 1).long())

    rows = (count * min(active, experts) // block + experts) * block
    senders = torch.arange(count, **options)[:, None].expand(count, active).flatten()
    places = torch.where(is_held, slots, rows).flatten().long()  # a spare place takes the rest
    tokens = torch.full((rows + 1,), count, **options).scatter(0, places, senders)[:rows]
    return slots * is_held, is_held, tokens, ends


class Moe(nn.Module):
    """Routes as Qwen3-MoE does, balanced by the Switch Transformer's loss.

    That loss weighs each expert's probability by `load`, its share of the previous step's global
    batch. This step's shares would depend on how the batch is split into micro-batches.
    """

    load: Tensor
    tally: Tensor  # its gradient counts each expert's tokens: once, whatever is recomputed

    def __init__(self, shape: Shape, kernels: Kernels) -> None:
        super().__init__()
        assert shape.experts
        count, self.active = shape.experts.count, shape.experts.active
        self.normalize = shape.experts.normalize
        self.pressure = shape.experts.balance * count * self.active / shape.depth
        self.gate = nn.Linear(shape.width, count, bias=False)
        self.experts = Experts(count, shape.width, shape.experts.width, kernels)
        self.register_buffer("load", torch.full((count,), 1 / count), persistent=False)
        self.register_buffer("tally", torch.zeros(count), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        probabilities = self.gate(x).float().softmax(1)
        scores, chosen = probabilities.topk(self.active, dim=1)
        if self.normalize:
            scores = scores / scores.sum(1, keepdim=True)
        chosen = chosen.int()
        output = self.experts(x, chosen, scores)
        slope = self.pressure * self.load
        balanced: Any = _Balance.apply(output, probabilities, self.tally, chosen, slope)
        return balanced


class _Balance(torch.autograd.Function):
    """Adds the balancing loss's gradient, for every token that affects the loss: not padding."""

    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        probabilities: Tensor,
        tally: Tensor,
        chosen: Tensor,
        slope: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(chosen, slope)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        chosen, slope = ctx.saved_tensors
        matters = (grads[0] != 0).any(1, keepdim=True)
        experts = torch.arange(len(slope), dtype=chosen.dtype, device=chosen.device)
        is_sent = (chosen[..., None] == experts).any(1) & matters
        return grads[0], matters * slope, is_sent.float().sum(0), None, None
