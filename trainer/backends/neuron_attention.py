"""Chooses Trainium's attention kernel for a run, and trusts NKI's only once it has agreed."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ...models.decoder import Decoder
from ...models.kernels.attention import AttentionKernel
from ...models.layers import Attend
from ..setup import Setup
from ..world import World

log = logging.getLogger("myelin")

# Modules whose `attention` takes `starts`, best first.
KERNELS = ["myelin.models.kernels.nki_attention"]
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}  # relative, for each head
_CHECKED_QUERIES = 256
FLASH_TILE = 512


@dataclass(frozen=True)
class Call:
    """The attention that one rank runs."""

    batch: int
    heads: int
    kv_heads: int
    length: int
    head_dim: int
    dtype: torch.dtype

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of the query, the key and the value."""
        heads = self.heads, self.kv_heads, self.kv_heads
        return [(self.batch, count, self.length, self.head_dim) for count in heads]


def flash_obstacle(query: Sequence[int], key: Sequence[int], value: Sequence[int]) -> str | None:
    """Why neither flash kernel takes tensors of these shapes, if that is so."""
    lengths, heads = (query[-2], key[-2]), math.prod(query[:-2])
    obstacles = {
        "its keys and values differ in shape": key != value,
        f"its length, {max(lengths)}, is no multiple of {FLASH_TILE}": any(
            length % FLASH_TILE for length in lengths
        ),
        f"its heads are {query[-1]} wide, over 128": query[-1] > 128,
        f"its batch x heads is {heads}, over 512": heads > 512,
    }
    return next((text for text, applies in obstacles.items() if applies), None)


def choose_attention(setup: Setup, world: World, device: torch.device, compares: bool) -> bool:
    """Sets the model's kernel. False if it will hold the full matrix of scores."""
    model, layout = setup.model, setup.layout
    if not isinstance(model, Decoder):
        return True
    shape = model.shape
    call = Call(
        setup.micro_batch,
        shape.heads // layout.tp // layout.cp,
        math.lcm(shape.kv_heads // layout.tp, layout.cp) // layout.cp,
        model.seq_len,
        shape.head_dim,
        setup.execution.dtype,
    )
    if obstacle := flash_obstacle(*call.shapes):
        log.warning(f"Attention holds the full score matrix, because {obstacle}.")
        return False
    if not setup.footprint.is_bounded:
        log.info("Attention: the compiler's flash kernel.")
        return True

    for name in KERNELS:
        try:
            kernel = import_module(name).attention
            as_run = setup.execution.compile(kernel) if setup.execution.compile else kernel
            problem = disagreement(as_run, call, device)
            problem = problem if compares else None
        except Exception as error:  # from an import, the kernel's own checks or the compiler
            kernel, problem = None, f"{type(error).__name__}: {error}".splitlines()[0]
        # All ranks or none, or they would compile different graphs.
        problems = [(rank, text) for rank, text in enumerate(world.gather(problem)) if text]
        if kernel and not problems:
            log.info(f"Attention: {name}" + ", which agrees with the reference." * compares)
            for module in model.modules():
                if isinstance(module, Attend):
                    module.kernel = kernel
            return True
        log.warning("{} is not used. On rank {}: {}".format(name, *problems[0]))
    log.warning("Attention: the masked fallback, which holds the full score matrix.")
    return False


def disagreement(kernel: AttentionKernel, call: Call, device: torch.device) -> str | None:
    """Runs `kernel` on the device at full size, against fp32 on the host.

    Only a sample of the queries gets a gradient, so the reference needs only their scores.
    """
    random = torch.Generator().manual_seed(0)

    def draw(shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=random).to(call.dtype).float()

    inputs = [draw(shape) for shape in call.shapes]
    rows = torch.randperm(call.length, generator=random)[:_CHECKED_QUERIES]
    grad_rows = draw(inputs[0][:, :, rows].shape)
    grad = torch.zeros_like(inputs[0]).index_copy_(2, rows, grad_rows)
    starts = _documents(call, random)

    moved = [x.to(call.dtype, copy=True).to(device).requires_grad_() for x in inputs]
    output = kernel(moved[0], moved[1], moved[2], starts.to(device))
    grads = torch.autograd.grad(output, moved, grad.to(call.dtype).to(device))
    output, *grads = (x.detach().cpu().float() for x in (output, *grads))

    query, key, value = (x.requires_grad_() for x in inputs)
    position = torch.arange(call.length)
    visible = (position <= rows[:, None]) & (position >= starts[:, None, rows, None])
    wanted = scaled_dot_product_attention(query[:, :, rows], key, value, visible, enable_gqa=True)
    names = ("output", "query gradient", "key gradient", "value gradient")
    expected = (wanted.detach(), *torch.autograd.grad(wanted, inputs, grad_rows))
    for name, actual, right in zip(names, (output[:, :, rows], *grads), expected, strict=True):
        error = ((actual - right).norm(dim=(2, 3)) / right.norm(dim=(2, 3))).max().item()
        if not error <= _TOLERANCES[call.dtype]:
            return f"its {name} differs from the reference's by {error:.2g} (relative)."
    return None


def _documents(call: Call, random: torch.Generator) -> Tensor:
    """Short documents that end inside tiles, then a long one that crosses many."""
    boundaries = torch.randint(call.length // 3, (call.batch, 6), generator=random)
    starts = torch.zeros(call.batch, call.length, dtype=torch.int64)
    return starts.scatter_(1, boundaries, boundaries).cummax(1).values.int()
