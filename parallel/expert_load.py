"""How the last global batch spread over each layer's experts, which steers the next step."""

import torch
from torch import Tensor, nn

from ..models.moe import Moe
from .mesh import Mesh
from .shards import Shard


class ExpertLoad:
    """Every rank keeps the table for all layers, those of other pipeline stages too."""

    def __init__(self, layers: list[Moe], mesh: Mesh) -> None:
        self.layers, self.mesh = layers, mesh
        self.state = {
            f"expert_load.{index}": Shard.whole(layer.load, mesh.layout.ranks)
            for index, layer in enumerate(layers)
        }
        for layer in layers:
            layer.tally.requires_grad_()

    @staticmethod
    def of(model: nn.Module, mesh: Mesh) -> "ExpertLoad | None":
        layers = [module for module in model.modules() if isinstance(module, Moe)]
        return ExpertLoad(layers, mesh) if layers else None

    def update(self, skip: Tensor) -> None:
        counts = []
        for layer in self.layers:
            count, layer.tally.grad = layer.tally.grad, None
            counts.append(torch.zeros_like(layer.load) if count is None else count)
        table = self.mesh.world.sum(torch.stack(counts))
        shares = table / table.sum(1, keepdim=True).clamp(min=1)
        for layer, share in zip(self.layers, shares.unbind(), strict=True):
            layer.load.copy_(torch.where(skip > 0, layer.load, share))

    def metrics(self) -> dict[str, float]:
        """The busiest and the idlest expert of any layer. 1 is an even share."""
        table = torch.stack([layer.load for layer in self.layers]).cpu()
        table = table * table.shape[1]
        return {"expert_load_max": table.max().item(), "expert_load_min": table.min().item()}
