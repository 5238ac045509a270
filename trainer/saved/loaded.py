"""A whole model in one process, to generate from, compare or export."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import nn

from ...common.errors import UserError
from ...models.base import Model
from ...models.build import assemble, read_blueprint
from ...models.config import ModelConfig, is_torchtitan
from ...models.formats.pretrained import open_pretrained
from ...models.formats.stored import Weights, aliases_of, tensors_of
from ...models.kernels.choice import Kernels
from ...models.wrapped import Wrapped
from .weights import Run, open_run

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Saved:
    """A run, a Hub id or a Hugging Face folder."""

    name: str
    run: Run | None
    model: Model  # on the meta device, without adapters
    weights: Callable[[], Weights]

    def load(
        self,
        length: int,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        depth: int | None = None,
    ) -> Model:
        """For sequences of up to `length` tokens. `depth` leaves out the later blocks."""
        blueprint = self.model.blueprint
        if depth:
            blueprint = replace(blueprint, fields=blueprint.fields | self.shortening(depth))
        model, weights, values = assemble(blueprint, length, Kernels()), self.weights(), {}
        for name, tensor in tensors_of(model).items():
            whole = weights[name].whole()
            if isinstance(tensor, nn.Parameter):
                values[name] = nn.Parameter(whole.to(device, dtype, copy=True))
            else:
                values[name] = whole.to(device, tensor.dtype, copy=True)
        values |= {alias: values[name] for alias, name in aliases_of(model).items()}
        model.load_state_dict(values, assign=True)
        return model.to(device).eval().requires_grad_(False)

    def room_after(self, prompt_length: int, wanted: int) -> int:
        """How many of `wanted` tokens the model has positions for."""
        longest = self.model.longest if isinstance(self.model, Wrapped) else None
        if longest and prompt_length >= longest:
            raise UserError(
                f"The prompt has {prompt_length} tokens, which fills the model's {longest} "
                "positions. Shorten it."
            )
        return min(wanted, longest - prompt_length) if longest else wanted

    def shortening(self, depth: int) -> dict[str, Any]:
        """The fields of the config that change when only `depth` blocks are kept."""
        fields, full = self.model.blueprint.fields, len(self.model.blocks())
        return {"num_hidden_layers": depth} | {
            name: value[:depth]
            for name, value in fields.items()
            if "layer" in name and isinstance(value, list) and len(value) == full
        }


def open_saved(name: str, implementation: str = "auto") -> Saved:
    """`implementation` is as the setting `model.implementation`."""
    config = ModelConfig(pretrained=name, implementation=implementation)
    if is_torchtitan(name):
        raise UserError(
            f"{name} is a torchtitan checkpoint, which holds no config. Start a run from it with "
            "model.pretrained, and use that run."
        )
    config.check()
    run = open_run(name, implementation)
    blueprint = run.record.blueprint if run else read_blueprint(config, seq_len=1, vocab_size=0)
    model = assemble(blueprint, 1, Kernels())
    weights = run.weights if run else lambda: open_pretrained(name, model)
    return Saved(name, run, model, cache(weights))
