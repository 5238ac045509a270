"""The `model.lora` section."""

from dataclasses import dataclass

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
