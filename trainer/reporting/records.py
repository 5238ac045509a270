"""A run's metrics on disk: `metrics.jsonl`, and the dashboards' copy."""

import json
import math
from functools import cached_property
from pathlib import Path
from typing import Any

from ...common.files import write_atomically
from ..config import Config
from .boards import Boards

METRICS = "metrics.jsonl"
Metrics = dict[str, Any]


class Records:
    """Drops what was logged after `step`, where the run resumes: those steps will run again."""

    def __init__(self, config: Config, step: int) -> None:
        self.config, self.step, self.file = config, step, config.run_dir / METRICS
        earlier = read_metrics(config.run_dir)
        self._kept = [row for row in earlier if row["step"] <= step]
        self.steps_lost = max(0, earlier[-1]["step"] - step) if earlier and step else 0
        write_atomically(self.file, "".join(map(_line, self._kept)))

    def write(self, metrics: Metrics) -> None:
        with self.file.open("a") as file:
            file.write(_line(metrics))
        self.boards.add_metrics(metrics)

    @cached_property
    def boards(self) -> Boards:
        """Opened on first use, since the import would delay step 1."""
        return Boards(self.config, self.step, self._kept)

    def close(self) -> None:
        if "boards" in vars(self):
            self.boards.close()


def read_metrics(folder: Path) -> list[Metrics]:
    file = folder / METRICS
    whole_lines = file.read_text().split("\n")[:-1] if file.exists() else []  # a kill can cut one
    return [json.loads(line) for line in whole_lines]


def curve(folder: Path, name: str) -> list[tuple[float, int]]:
    """Each value of a metric, with its step."""
    return [(row[name], row["step"]) for row in read_metrics(folder) if row.get(name) is not None]


def _line(metrics: Metrics) -> str:
    """JSON has no NaN, so a value that is not finite is null."""
    finite = {k: v if v is not None and math.isfinite(v) else None for k, v in metrics.items()}
    return json.dumps(finite) + "\n"
