"""The `model` section."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..common.errors import UserError
from ..common.settings import setting
from .lora_config import LoraConfig


@dataclass
class ModelConfig:
    config: Any = setting(
        None,
        "The shape: a Hub id, a folder with a `config.json`, or that file's fields inline.",
        defines_run=True,
        as_typed=True,
    )
    pretrained: str | None = setting(
        None,
        "Hub id, folder or run folder to take both shape and weights from, or a torchtitan "
        "checkpoint to take the weights from.",
        defines_run=True,
        as_typed=True,
    )
    implementation: str = setting(
        "auto",
        "`native`, `transformers`, or your own class as `FILE.py:CLASS` or `MODULE:CLASS`. "
        "`auto` is native where that covers the config.",
        defines_run=True,
        as_typed=True,
    )
    lora: LoraConfig = field(default_factory=LoraConfig)

    def complete(self) -> None:
        if brings_shape(self.pretrained):
            self.config = None
        self.check()

    def check(self) -> None:
        is_own = ":" in self.implementation
        if not is_own and self.implementation not in ("auto", "native", "transformers"):
            raise UserError(
                f"model.implementation={self.implementation} is not valid. Use auto, native, "
                "transformers, or your own class as FILE.py:CLASS."
            )
        if not (self.config or is_own or brings_shape(self.pretrained)):
            if self.pretrained:
                raise UserError("A torchtitan checkpoint holds no shape. Give model.config too.")
            raise UserError("No model is set. Give model.config or model.pretrained.")
        self.lora.check()


def brings_shape(pretrained: str | None) -> bool:
    return bool(pretrained) and not is_torchtitan(pretrained)


def is_torchtitan(pretrained: str) -> bool:
    folder = Path(pretrained).expanduser()
    return (folder / ".metadata").is_file() and not (folder / "config.yaml").exists()
