"""The `model` section."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..common.errors import UserError
from ..common.settings import setting


@dataclass
class LoraConfig:
    rank: int = setting(
        0, "Train adapters of this rank and freeze the rest; 0 is off.", minimum=0, defines_run=True
    )
    alpha: float | None = setting(
        None,
        "An adapter's output is scaled by alpha / rank. Twice the rank.",
        minimum=1e-6,
        defines_run=True,
    )
    targets: list[str] | None = setting(
        None,
        "The layers to adapt, as in `[q_proj,v_proj]`. Every linear layer of every block.",
        defines_run=True,
    )

    def check(self) -> None:
        if not self.rank and (self.alpha or self.targets):
            raise UserError("model.lora.rank is 0, which trains every weight. Set it, as in 16.")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0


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
