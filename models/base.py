"""What the trainer asks of a model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

if TYPE_CHECKING:
    from .formats.record import Blueprint


@dataclass(frozen=True)
class Normal:
    """How a parameter starts. With no spread it is a constant."""

    mean: float = 0.0
    std: float = 0.0


class Model(nn.Module):
    """`forward` takes a batch's arrays by name and returns the loss, summed over its targets.

    Any module in the tree may declare, as class attributes:

    - `tp_plan`: how tensor parallelism splits each child; see `parallel/tensor.py`.
    - `joined`: the linear layers that it runs as one matmul, through `project`.
    - `recomputable`: the methods that selective recomputation runs again.
    """

    description: str
    vocab_size: int | None = None  # None for a model that does not read tokens
    blueprint: "Blueprint"  # what it was built from; set by `build_model`
    width: int  # of the hidden states
    may_draw_randomly = True  # as dropout does
    context_heads = 0  # attention heads that context parallelism can deal out
    expert_count = 0  # experts in a layer that expert parallelism can deal out

    def blocks(self) -> Sequence[nn.Module]:
        """The repeated parts. Each is sharded, recomputed and compiled as a unit."""
        raise NotImplementedError

    def ends(self) -> Sequence[nn.Module]:
        """Other large parts whose weights are needed only while they run."""
        return []

    def compiled_parts(self) -> Sequence[nn.Module]:
        return self.blocks()

    def split_sizes(self) -> dict[str, int]:
        """The sizes that tensor parallelism must divide, by name. Empty if it is not supported."""
        return {}

    def stage(self, blocks: range, is_first: bool, is_last: bool) -> "Model":
        """A pipeline stage over this model's own modules, under the same names.

        Its `forward` takes what the stage before returned, then the batch.
        """
        raise NotImplementedError

    def head_cost(self) -> float:
        """The work after the last block, in blocks."""
        return 0.0

    def shared_by_end_stages(self) -> list[str]:
        """Weights that the first and the last pipeline stage both hold."""
        return []

    def initial(self, name: str) -> Normal:
        raise NotImplementedError

    def flops_per_token(self) -> float:
        """Forward and backward, without recomputation."""
        return 6.0 * self.parameter_count()

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Modules built inside hold no weights, while their buffers (RoPE tables) keep their values."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta:  # tied to one that has already moved
            return parameter
        return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)

    hook: Any = to_meta  # torch's annotation leaves out that a hook may return a replacement
    with nn.modules.module.register_module_parameter_registration_hook(hook):
        yield
