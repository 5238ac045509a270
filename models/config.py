"""The `model` section."""

from dataclasses import dataclass
from typing import Any

from ..common.errors import UserError
from ..common.settings import setting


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
        "Hub id, folder or run folder to take both shape and weights from.",
        defines_run=True,
        as_typed=True,
    )

    def check(self) -> None:
        if not self.config and not self.pretrained:
            raise UserError("No model is set. Give model.config or model.pretrained.")
