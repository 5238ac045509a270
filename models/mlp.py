"""A small regression network: its step time is mostly the framework's overhead."""

from collections.abc import Sequence

from torch import Tensor, nn

from .base import Model, Normal


class Mlp(Model):
    """Square layers with ReLU between them, under a mean squared error."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.width = width
        self.description = f"MLP, {depth} layers of {width} x {width}"
        self.layers = nn.Sequential(nn.Linear(width, width))
        for _ in range(depth - 1):
            self.layers.extend([nn.ReLU(), nn.Linear(width, width)])

    def forward(self, inputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        first: nn.Linear = self.layers[0]  # pyright: ignore[reportAssignmentType]
        outputs = self.layers(inputs.to(first.bias.dtype))
        return ((outputs.float() - targets).square().mean(1) * weights).sum()

    def blocks(self) -> Sequence[nn.Module]:
        return []

    def compiled_parts(self) -> Sequence[nn.Module]:
        return [self]

    def initial(self, name: str) -> Normal:
        return Normal() if name.endswith(".bias") else Normal(std=self.width**-0.5)
