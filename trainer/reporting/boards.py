"""The dashboards that chart a run: TensorBoard, and Weights & Biases if asked for."""

import hashlib
import textwrap
from collections.abc import Sequence
from typing import Any

from ...common.errors import UserError
from ...common.settings import walk
from ..config import Config
from ..settings.compose import to_yaml

# Groups are shown in alphabetical order, and the loss is to come first. The rest are `system/`.
_CHARTS = {
    "loss": "loss/train",
    "eval_loss": "loss/held_out",
    "grad_norm": "optimizer/grad_norm",
    "lr": "optimizer/lr",
    "expert_load_max": "routing/expert_load_max",
    "expert_load_min": "routing/expert_load_min",
    "steps_per_s": "speed/steps_per_s",
    "tokens_per_s": "speed/tokens_per_s",
    "mfu": "speed/mfu",
}


class Boards:
    """The run resumes after `step`, with the metrics `kept`. What came later is hidden."""

    def __init__(self, config: Config, step: int, kept: Sequence[dict[str, Any]]) -> None:
        from torch.utils.tensorboard import SummaryWriter
        from torch.utils.tensorboard.summary import hparams

        self.writer: Any = SummaryWriter(config.run_dir / "tensorboard", purge_step=step + 1)
        # TensorBoard's default reader ignores `purge_step`, but cuts a curve at a repeated step.
        last = {chart: (v, row["step"]) for row in kept for chart, v in _charts(row).items()}
        for chart, point in last.items():
            self.writer.add_scalar(chart, *point)
        # Only this run's values: given no list of columns, HParams opens on those that differ.
        settings = _flat_settings(config)
        _columns, values, _ending = hparams(settings, {})
        self.writer.file_writer.add_summary(values)
        self.add_text("config", to_yaml(config), step + 1)
        self.wandb = _open_wandb(config, settings) if config.log.wandb else None

    def add_metrics(self, metrics: dict[str, Any]) -> None:
        charts = _charts(metrics)
        for chart, value in charts.items():
            self.writer.add_scalar(chart, value, metrics["step"])
        self.writer.flush()  # or a kill would leave a gap in the curves
        if self.wandb:
            self.wandb.log({"step": metrics["step"], **charts})

    def add_text(self, title: str, text: str, step: int) -> None:
        self.writer.add_text(title, textwrap.indent(text, "    "), step)  # not read as Markdown

    def close(self) -> None:
        self.writer.close()
        if self.wandb:
            self.wandb.finish()


def _charts(metrics: dict[str, Any]) -> dict[str, float]:
    known = {name: v for name, v in metrics.items() if name != "step" and v is not None}
    return {_CHARTS.get(name, f"system/{name}"): value for name, value in known.items()}


def _flat_settings(config: Config) -> dict[str, Any]:
    flat = {}
    for key, _, value in walk(config):
        fields = {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else None
        for name, item in (fields or {key: value}).items():
            flat[name] = item if isinstance(item, int | float) else str(item)
    del flat["run.dir"]  # it names the row
    return flat


def _open_wandb(config: Config, settings: dict[str, Any]) -> Any:
    import wandb  # pyright: ignore[reportMissingImports]

    folder = config.run_dir.resolve()
    identity = hashlib.sha256(repr((folder, config.experiment())).encode()).hexdigest()[:16]
    place = {"project": config.log.wandb, "name": folder.name, "id": identity, "dir": folder}
    try:
        run = wandb.init(**place, resume="allow", config=settings)
    except wandb.Error as error:
        raise UserError(f"log.wandb={config.log.wandb}: {error}") from error
    run.define_metric("*", step_metric="step")  # W&B's own step cannot go back after a resume
    return run
