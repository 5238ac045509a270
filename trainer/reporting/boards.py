"""The dashboards that chart a run. Each opens on first use: its import would delay step 1."""

import hashlib
from importlib.util import find_spec
from typing import Any

from ...common.errors import UserError
from ...common.settings import walk
from ..config import Config
from ..settings.compose import to_yaml

_CHARTS = {
    "loss": "loss/train",
    "eval_loss": "loss/held_out",
    "grad_norm": "optimizer/grad_norm",
    "lr": "optimizer/lr",
    "steps_per_s": "speed/steps_per_s",
    "tokens_per_s": "speed/tokens_per_s",
    "mfu": "speed/mfu",
    "expert_load_max": "experts/load_max",
    "expert_load_min": "experts/load_min",
}


def check_boards(config: Config) -> None:
    if config.log.wandb and not find_spec("wandb"):
        raise UserError("log.wandb is set, but wandb is missing. Run: pip install '.[wandb]'")


class Boards:
    """Hides what was charted after `step`, where the run resumes."""

    def __init__(self, config: Config, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter
        from torch.utils.tensorboard.summary import hparams

        settings = _flat_settings(config)
        self.writer: Any = SummaryWriter(config.run_dir / "tensorboard", purge_step=step + 1)
        compared = dict.fromkeys(_CHARTS[name] for name in ("loss", "eval_loss", "tokens_per_s"))
        for summary in hparams(settings, compared):  # `add_hparams` would start a second run
            self.writer.file_writer.add_summary(summary)
        self.wandb = _open_wandb(config, settings) if config.log.wandb else None
        self.add_text("config", to_yaml(config), step + 1)

    def add_metrics(self, metrics: dict[str, Any]) -> None:
        charts = {
            _CHARTS.get(name, f"device/{name}"): value
            for name, value in metrics.items()
            if name != "step" and value is not None
        }
        for chart, value in charts.items():
            self.writer.add_scalar(chart, value, metrics["step"])
        self.writer.flush()  # or a kill would leave a gap in the curves
        if self.wandb:
            self.wandb.log({"step": metrics["step"], **charts})

    def add_text(self, title: str, text: str, step: int) -> None:
        indented = "".join(f"    {line}\n" for line in text.splitlines())  # not read as Markdown
        self.writer.add_text(title, indented, step)

    def close(self) -> None:
        self.writer.close()
        if self.wandb:
            self.wandb.finish()


def _flat_settings(config: Config) -> dict[str, Any]:
    flat = {}
    for key, _, value in walk(config):
        fields = {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else None
        for name, item in (fields or {key: value}).items():
            flat[name] = item if isinstance(item, int | float) else str(item)
    return flat


def _open_wandb(config: Config, settings: dict[str, Any]) -> Any:
    import wandb  # pyright: ignore[reportMissingImports]

    folder = config.run_dir.resolve()
    identity = hashlib.sha256(repr((folder, config.experiment())).encode()).hexdigest()[:16]
    try:
        run = wandb.init(
            project=config.log.wandb,
            name=folder.name,
            id=identity,
            resume="allow",
            dir=folder,
            config=settings,
        )
    except wandb.Error as error:
        raise UserError(f"log.wandb={config.log.wandb}: {error}") from error
    run.define_metric("*", step_metric="step")  # W&B's own step cannot go back after a resume
    return run
