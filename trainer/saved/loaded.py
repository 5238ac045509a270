"""A whole model in one process, to generate from, compare or export."""

from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...common.errors import UserError
from ...data.tokenizer import Tokenizer, load_tokenizer
from ...models.base import Model
from ...models.build import assemble, read_blueprint
from ...models.config import ModelConfig, is_torchtitan
from ...models.formats.record import read_record
from ...models.formats.stored import tensors_of
from ...models.wrapped import Wrapped
from ..checkpoint.reader import open_checkpoint
from .weights import open_weights

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Saved:
    """A run, a Hub id or a Hugging Face folder. `implementation` is as that setting."""

    def __init__(self, name: str, implementation: str = "auto") -> None:
        if is_torchtitan(name):
            raise UserError(
                f"{name} is a torchtitan checkpoint, which holds no config. Start a run from it "
                "with model.pretrained, and use that run."
            )
        config = ModelConfig(pretrained=name, implementation=implementation)
        config.check()
        self.name, self.record = name, read_record(name)
        self.checkpoint = open_checkpoint(name) if self.record else None
        self.model = assemble(read_blueprint(config, seq_len=1, vocab_size=0))  # holds no weights
        self.longest = self.model.longest if isinstance(self.model, Wrapped) else None
        # By its step, because a live run may have a newer checkpoint by the time they are read.
        source = str(self.checkpoint.folder) if self.checkpoint else name
        self.open_weights = cache(lambda: open_weights(source, self.model))

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """None for a run on synthetic data, and for a folder with no tokenizer."""
        folder = Path(self.name).expanduser()
        if self.checkpoint:
            has_none = self.checkpoint.config.data.synthetic
        else:
            has_none = folder.is_dir() and not [*folder.glob("tokenizer*"), *folder.glob("vocab.*")]
        return None if has_none else load_tokenizer(self.name)

    def read(self, name: str, like: Tensor, dtype: torch.dtype) -> Tensor:
        """A parameter comes in `dtype`. A buffer, such as a router's bias, keeps its precision."""
        dtype = dtype if isinstance(like, nn.Parameter) else like.dtype
        return self.open_weights()[name].whole().to(dtype)

    def load(
        self, length: int, device: torch.device, dtype: torch.dtype = torch.float32, **changes: Any
    ) -> Model:
        """For sequences of up to `length` tokens. `changes` are to fields of the config."""
        blueprint = self.model.blueprint
        model = assemble(replace(blueprint, fields=blueprint.fields | changes), length)
        for name, tensor in tensors_of(model).items():
            values = self.read(name, tensor, dtype).to(device)
            values = nn.Parameter(values) if isinstance(tensor, nn.Parameter) else values
            torch.utils.swap_tensors(tensor, values)  # in place, so that tied ones stay tied
        return model.to(device).eval().requires_grad_(False)

    def room_after(self, prompt: list[int], wanted: int) -> int:
        """How many of `wanted` tokens the model has positions for."""
        if self.longest and len(prompt) >= self.longest:
            raise UserError(
                f"The prompt has {len(prompt)} tokens, which fills the model's {self.longest} "
                "positions. Shorten it."
            )
        return min(wanted, self.longest - len(prompt)) if self.longest else wanted
