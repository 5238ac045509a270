"""Low-rank adapters (LoRA), with the arithmetic and the initial spread of PEFT's.

PEFT's own layers would rename the base weights, and hide them from `tp_plan`.
"""

from torch import Tensor, nn
from torch.nn.functional import linear

from ..common.errors import UserError, suggest
from .base import Model, Normal
from .config import LoraConfig

_ROUTERS = (".gate", ".router")


class LoraLinear(nn.Module):
    """A linear layer whose weight acts as `weight + scale * lora_B @ lora_A`."""

    def __init__(self, base: nn.Module, config: LoraConfig) -> None:
        super().__init__()
        self.scale, self.transposed = config.scale, is_transposed(base)
        self.weight, self.bias = base.get_parameter("weight"), base._parameters["bias"]
        outputs, inputs = self.weight.shape[:: -1 if self.transposed else 1]
        self.lora_A = nn.Parameter(self.weight.new_empty(config.rank, inputs))
        self.lora_B = nn.Parameter(self.weight.new_empty(outputs, config.rank))

    def forward(self, x: Tensor) -> Tensor:
        base = linear(x, self.weight.T if self.transposed else self.weight, self.bias)
        return base + linear(linear(x, self.lora_A) * self.scale, self.lora_B)


def add_adapters(model: Model, config: LoraConfig) -> None:
    """Freezes the model and gives the chosen layers an adapter each."""
    model.requires_grad_(False)
    initial, of_base = {}, model.initial
    for name, layer in _chosen_layers(model, config.targets).items():
        adapted = LoraLinear(layer, config)
        model.set_submodule(name, adapted)
        initial[f"{name}.lora_A"] = Normal(std=(3 * adapted.lora_A.shape[1]) ** -0.5)
        initial[f"{name}.lora_B"] = Normal()  # so that training starts from the base model
    model.initial = lambda name: initial.get(name) or of_base(name)
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    model.description += f"; LoRA of rank {config.rank} trains {trained:,} weights"


def is_adapter(name: str) -> bool:
    """Whether a parameter is an adapter's, which no pretrained model has."""
    return name.endswith((".lora_A", ".lora_B"))


def is_transposed(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Conv1D"  # GPT-2's, which stores [inputs, outputs]


def _chosen_layers(model: Model, targets: list[str] | None) -> dict[str, nn.Module]:
    in_blocks = {part for block in model.blocks() or [model] for part in block.modules()}
    layers = {
        name: part
        for name, part in model.named_modules()
        # By exact type: a subclass may compute something else, which an adapter would replace.
        if part in in_blocks and (type(part) is nn.Linear or is_transposed(part))
    }
    if not layers:
        raise UserError("This model has no linear layer to adapt. Use model.lora.rank=0.")
    if not targets:  # a router is left alone: a small change to it moves tokens between experts
        return {name: part for name, part in layers.items() if not name.endswith(_ROUTERS)}
    chosen = {}
    for target in targets:
        matches = {name: part for name, part in layers.items() if f".{name}".endswith(f".{target}")}
        if not matches:
            hint = suggest(target, {name.rpartition(".")[2] for name in layers})
            raise UserError(f"model.lora.targets: no block has a linear layer '{target}'. {hint}")
        chosen |= matches
    return chosen
