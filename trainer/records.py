"""A run's metrics on disk: `metrics.jsonl` and TensorBoard events."""

import json
import math
from functools import cached_property
from pathlib import Path
from typing import Any

from ..common.files import write_atomically

Metrics = dict[str, Any]

_CHARTS = {
    "loss": "loss/train",
    "eval_loss": "loss/held_out",
    "grad_norm": "optimizer/grad_norm",
    "lr": "optimizer/lr",
    "steps_per_s": "speed/steps_per_s",
    "tokens_per_s": "speed/tokens_per_s",
    "mfu": "speed/mfu",
}


class Records:
    """Drops what was logged after `step`, where the run resumes: those steps will run again."""

    def __init__(self, folder: Path, step: int, settings: str) -> None:
        self.folder, self.step, self.settings = folder, step, settings
        self.file = folder / "metrics.jsonl"
        self.history = [row for row in read_metrics(folder) if row["step"] <= step]
        write_atomically(self.file, "".join(map(_line, self.history)))

    def write(self, metrics: Metrics) -> None:
        self.history.append(metrics)
        with self.file.open("a") as file:
            file.write(_line(metrics))
        for name, value in metrics.items():
            if name != "step" and value is not None:
                self.board.add_scalar(_CHARTS.get(name, f"device/{name}"), value, metrics["step"])

    def write_text(self, title: str, text: str, step: int) -> None:
        indented = "".join(f"    {line}\n" for line in text.splitlines())  # not read as Markdown
        self.board.add_text(title, indented, step)

    @cached_property
    def board(self) -> Any:
        """Opened on first use, since its import would delay the first step."""
        from torch.utils.tensorboard import SummaryWriter

        self.board = SummaryWriter(self.folder / "tensorboard", purge_step=self.step + 1)
        self.write_text("config", self.settings, self.step + 1)
        return self.board

    def close(self) -> None:
        if "board" in vars(self):
            self.board.close()


def read_metrics(folder: Path) -> list[Metrics]:
    file = folder / "metrics.jsonl"
    whole_lines = file.read_text().split("\n")[:-1] if file.exists() else []  # a kill can cut one
    return [json.loads(line) for line in whole_lines]


def _line(metrics: Metrics) -> str:
    """JSON has no NaN, so a value that is not finite is null."""
    finite = {k: v if v is not None and math.isfinite(v) else None for k, v in metrics.items()}
    return json.dumps(finite) + "\n"
