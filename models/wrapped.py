"""Trains a plain module that turns token ids [batch, sequence] into logits."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ..common.errors import UserError
from .base import Model
from .formats.stored import Stored, Weights, tensors_of

PREFIX = "net."


class Wrapped(Model):
    """`construct` builds the module, with its own initial weights.

    `longest` is the number of positions that it has, if they are limited.
    """

    def __init__(
        self, construct: Callable[[], nn.Module], vocab_size: int, longest: int | None
    ) -> None:
        super().__init__()
        self.construct, self.vocab_size, self.longest = construct, vocab_size, longest
        self.net = construct()
        self.description = type(self.net).__name__
        self.scored = slice(None)  # the positions that `net` gives logits for

    def forward(self, inputs: Tensor, targets: Tensor, starts: Tensor | None = None) -> Tensor:
        logits, penalty = self.predict(inputs, starts)
        targets = targets[:, self.scored].flatten().long()
        loss = cross_entropy(logits.flatten(0, 1).float(), targets, reduction="sum")
        if penalty is not None and self.training:
            loss = loss + (penalty - penalty.detach()) * (targets >= 0).sum()
        return loss

    def predict(self, ids: Tensor, starts: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The logits, and a penalty per token that joins the gradient but not the shown loss."""
        if starts is not None:
            raise self.cannot_isolate()
        logits = self.net(ids.long())
        if not isinstance(logits, Tensor) or logits.shape[:-1] != ids.shape:
            found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise UserError(
                f"{type(self.net).__name__} must return the logits alone, as [batch, sequence, "
                f"vocabulary]. For ids of {list(ids.shape)} it returned {found}."
            )
        return logits, None

    def cannot_isolate(self) -> UserError:
        return UserError(
            f"{type(self.net).__name__} cannot keep packed documents or conversations apart. "
            "Train it on plain text, with data.isolate_documents=false."
        )

    def blocks(self) -> Sequence[nn.Module]:
        return blocks_of(self.net)

    def drawn(self, seed: int) -> Weights:
        """The module's own initial weights. They take the host memory of a whole model."""

        @cache
        def tensors() -> dict[str, Tensor]:
            with seeded(seed):
                return self.construct().state_dict()

        return self.computed(lambda name: tensors()[name])

    def computed(self, make: Callable[[str], Tensor]) -> Weights:
        """`make` gives a whole tensor, by its name in `net`."""
        return {
            PREFIX + name: Stored.computed(tensor.shape, lambda name=name: make(name))
            for name, tensor in tensors_of(self.net).items()
        }

    def from_disk(self, on_disk: Weights) -> Weights:
        return {PREFIX + name: stored for name, stored in on_disk.items()}

    def to_disk(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name.removeprefix(PREFIX): tensor for name, tensor in tensors.items()}


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The host's generator alone, and only inside."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        yield


def blocks_of(net: nn.Module) -> list[nn.Module]:
    """The members of the list that holds the most weights."""
    lists = [part for part in net.modules() if isinstance(part, nn.ModuleList)]
    largest = max(lists, key=lambda part: sum(p.numel() for p in part.parameters()), default=[])
    return list(largest)
