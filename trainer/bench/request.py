"""What one set of processes is asked to time. Free of torch."""

from dataclasses import dataclass
from pathlib import Path

from ...common.errors import UserError
from ..config import Config
from ..settings.compose import compose

HARDWARE = ("memory", "matmul", "collectives")

_FIXED = ("data=synthetic", "train.steps=1", "checkpoint.every=0", "checkpoint.keep_every=0")
_UNSET = (
    "train.stop_at",
    "train.max_minutes",
    "train.skip",
    "checkpoint.mirror",
    "profile",
    "run.dir",
)
_OURS = {"data.path", "data.synthetic", "train.epochs", *(s.split("=")[0] for s in _FIXED), *_UNSET}


@dataclass(frozen=True)
class Request:
    workloads: list[str]
    overrides: list[str]
    config_dir: str | None
    windows: int
    seconds: float

    @property
    def recipe(self) -> str | None:
        return next((name for name in self.workloads if name not in HARDWARE), None)

    def config(self) -> Config:
        """The recipe on synthetic data, in a folder that no real run uses."""
        typed = dict(override.lstrip("+").split("=", 1) for override in self.overrides)
        parent = Path(typed.pop("run.dir", "outputs"))
        if refused := [
            key for key in typed if key in _OURS and f"{key}={typed[key]}" not in _FIXED
        ]:
            raise UserError(
                f"myelin bench trains on synthetic data for --windows x --seconds, and saves "
                f"nothing. Leave out {refused[0]}, or use myelin train."
            )
        recipe = [f"recipe={self.recipe}"] if self.recipe else []
        unset = [f"{key}=null" for key in _UNSET]
        config = compose([*recipe, *self.overrides, *_FIXED, *unset], self.config_dir)
        config.run.dir = str(parent / f".bench-{config.run_dir.name}")
        return config
