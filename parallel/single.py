"""Mixed precision on a rank that shares nothing.

Weights are joined for good and cast once a step, and each matmul adds its weight gradient straight
to the step's sum. Autograd would cast, round and add anew for every micro-batch.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..models.decoder import Decoder
from ..models.linear import linear_groups, train_through
from ..models.matmul import Matmul, Resident
from .wrapping import wrap_forward


class ResidentWeights:
    """Takes over the matrices of a model that is still on the meta device."""

    def __init__(self, model: Decoder, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.matmuls: list[Any] = []
        self.gradients: list[tuple[nn.Parameter, Tensor]] = []
        for group in linear_groups(model):
            matmul = getattr(group[0], "matmul", None) or Matmul()
            train_through(matmul, group)
            matmul.resident = self._join(group)
            self.matmuls.append(matmul)
        table, head, self.is_tied = model.model.embed_tokens, model.lm_head, model.shape.tied
        padding = -head.vocab_size % head.matmul.alignment
        head.matmul.resident = self._join([table if self.is_tied else head], padding)
        self.matmuls.append(head.matmul)
        self.table = head.matmul.resident if self.is_tied else self._join([table])
        wrap_forward(table, self._look_up)

    def _join(self, modules: Sequence[Any], padding: int = 0) -> Resident:
        sizes, first = [len(module.weight) for module in modules], modules[0].weight
        shape = sum(sizes) + padding, first.shape[1]
        joined = Resident(torch.zeros(shape, dtype=first.dtype, device=self.device))
        masters, gradients = (
            t[: sum(sizes)].split(sizes) for t in (joined.master, joined.gradient)
        )
        for module, master, gradient in zip(modules, masters, gradients, strict=True):
            module.weight = nn.Parameter(master)
            self.gradients.append((module.weight, gradient))
        return joined

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around a step's micro-batches. Leaves each gradient where autograd would."""
        for matmul in self.matmuls:
            resident = matmul.resident
            resident.is_stale.fill_(True)
            if resident.master.dtype != self.dtype:  # compact state has no room for FP8 copies
                resident.working = matmul.cast_master(resident.master, self.dtype)
        if not self.is_tied:  # or the head's first product overwrites it
            self.table.gradient.zero_()
        yield
        for matmul in self.matmuls:
            matmul.resident.working = None
        for weight, gradient in self.gradients:
            weight.grad = gradient

    def _look_up(self, _whole_table_look_up: object, ids: Tensor) -> Tensor:
        rows = self.table.master.index_select(0, ids).to(self.dtype)
        if torch.is_grad_enabled():
            rows.requires_grad_().register_hook(partial(self._add_rows, ids))
        return rows

    def _add_rows(self, ids: Tensor, grad: Tensor) -> None:
        """Sums like tokens first. With one addend for each row, atomics keep the result exact."""
        ordered = ids.sort().values
        places = torch.searchsorted(ordered, ids)
        sums = torch.ops.aten.embedding_dense_backward(grad.float(), places, len(ids), -1, False)
        self.table.gradient.index_add_(0, ordered, sums.to(self.table.gradient.dtype))
