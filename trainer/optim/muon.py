"""Muon for the blocks' matrices, AdamW for the rest.

Each update is orthogonalised whole, so it is the same on any layout, and the matrices are dealt
out so that each rank works on its own few. Updates are scaled to AdamW's size, so one learning
rate serves both (Liu et al., "Muon is Scalable for LLM Training"). torch's own Muon takes
neither shards nor stacked experts, and does not run on Neuron.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ...parallel.collectives import Group
from ...parallel.sharded import ShardedModel
from ...parallel.shards import pad_to
from .config import OptimizerConfig
from .elementwise import AdamW

_MOMENTUM = 0.95
_ELEMENTS_AT_ONCE = 2**26  # of whole matrices on one rank


@dataclass(frozen=True)
class _Stack:
    """Like matrices that are updated together."""

    names: list[str]
    momentum: Tensor  # [len(names), *local shape]
    shape: torch.Size  # rows and columns of a whole matrix
    cuts: list[tuple[Group, int | None]]  # who shares them, and along which of those two, if either


class Muon(AdamW):
    def __init__(self, config: OptimizerConfig, model: ShardedModel, gates_on_device: bool) -> None:
        blocks = model.module.blocks() or [model.module]
        in_blocks = {id(weight) for block in blocks for weight in block.parameters()}
        alike = defaultdict(list)
        for name, weight in model.trainable.items():
            if id(weight.tensor) in in_blocks and len(weight.shape) > 1:
                alike[weight.shape, weight.splits].append(name)
        matrices = {name for names in alike.values() for name in names}
        super().__init__(config, model, gates_on_device, leaving_out=matrices)
        self.dtype = model.execution.dtype
        self.stacks = [stack for names in alike.values() for stack in self._stack(names, model)]

    def _stack(self, names: list[str], model: ShardedModel) -> list[_Stack]:
        first = self.weights[names[0]]
        experts = len(first.shape) - 2  # leading dimensions, whose cuts leave matrices whole
        cuts: list[tuple[Group, int | None]] = [(model.mesh.group("replicate"), None)]
        for axis, dim in reversed(first.splits):
            if dim >= experts:
                cuts.append((model.mesh.group(axis), dim - experts))
        ranks = math.prod(group.size for group, _ in cuts)
        size = ranks * max(1, _ELEMENTS_AT_ONCE // first.shape.numel())
        stacks = []
        for start in range(0, len(names), size):
            some = names[start : start + size]
            momentum = first.local.new_zeros(len(some), *first.local.shape)
            for name, own in zip(some, momentum, strict=True):
                self.state[f"momentum.{name}"] = self.weights[name].holding(own)
            if math.prod(momentum.shape[:-2]):
                stacks.append(_Stack(some, momentum, first.shape[-2:], cuts))
        return stacks

    def _update(self, gradients: Mapping[str, Tensor], lr: float, gate: dict[str, Tensor]) -> None:
        go = 1 - gate["found_inf"] if gate else 1.0
        for stack in self.stacks:
            grad = torch.stack([gradients[name] for name in stack.names])
            if gate:
                grad = torch.where(gate["found_inf"] > 0, 0, grad.div_(gate["grad_scale"]))
            stack.momentum.add_((grad - stack.momentum).mul_(go * (1 - _MOMENTUM)))
            nesterov = grad.add_(stack.momentum - grad, alpha=_MOMENTUM).to(self.dtype)
            update = _whole_on_one_rank(nesterov.flatten(0, -3), stack.cuts, stack.shape)
            if update.numel():
                update = update.reshape(grad.shape).float()
                update = update.mul_(go * lr * 0.2 * math.sqrt(max(stack.shape)))
                weights = [self.weights[name].local for name in stack.names]
                torch._foreach_mul_(weights, 1 - go * lr * self.config.weight_decay)
                torch._foreach_sub_(weights, update.unbind())
        super()._update(gradients, lr, gate)


def _whole_on_one_rank(
    pieces: Tensor, cuts: list[tuple[Group, int | None]], shape: torch.Size
) -> Tensor:
    """Orthogonalises [matrices, rows, columns] pieces, trading pieces of all for some whole."""
    if not cuts:
        return orthogonalize(pieces)
    (group, dim), *inner = cuts
    if group.size == 1:
        return _whole_on_one_rank(pieces, inner, shape)
    count = len(pieces)
    pieces = pad_to(pieces, 0, -(-count // group.size) * group.size)
    if dim is None:
        return group.gather(_whole_on_one_rank(group.own_slice(pieces), inner, shape))[:count]
    joined_length = shape[dim] // math.prod(g.size for g, along in inner if along == dim)
    own_length, length, dim = pieces.shape[dim + 1], -(-joined_length // group.size), dim + 1
    received = group.exchange(pad_to(pieces, dim, length))
    joined = torch.cat(received.chunk(group.size), dim).narrow(dim, 0, joined_length)
    done = pad_to(_whole_on_one_rank(joined, inner, shape), dim, length * group.size)
    return group.exchange(torch.cat(done.chunk(group.size, dim)))[:count].narrow(dim, 0, own_length)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps (Keller Jordan's), which bring every singular value near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-20)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return x.mT if is_tall else x
