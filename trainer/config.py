"""The typed schema of every setting. Sections that belong to a package are declared there."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..common.errors import UserError
from ..common.settings import setting, walk
from ..data.config import DataConfig
from ..models.config import ModelConfig, brings_shape
from ..parallel.config import ParallelConfig
from .checkpoint.config import CheckpointConfig, RunConfig
from .optim.config import OptimizerConfig, ScheduleConfig
from .settings.cluster import ClusterConfig


@dataclass
class TrainConfig:
    steps: int = setting(1000, "Optimizer steps in the run.", minimum=1, defines_run=True)
    epochs: float | None = setting(
        None, "Passes over the data, in place of `steps`.", minimum=1e-6, defines_run=True
    )
    global_batch: int = setting(
        16, "Sequences in a step, over all ranks.", minimum=1, defines_run=True
    )
    micro_batch: int | None = setting(
        None, "Sequences that a rank runs at once. Chosen to fit memory.", minimum=1
    )
    stop_at: int | None = setting(
        None, "Save and stop after this step, leaving the schedule as it is.", minimum=1
    )
    max_minutes: float | None = setting(
        None, "Save and stop once the process has run this long.", minimum=0
    )
    skip: str | None = setting(
        None,
        "Steps to leave out, with their batches: `1200-1250,3000`. A run that has already "
        "trained on one goes back to the last checkpoint before it.",
        as_typed=True,
    )
    max_non_finite: int = setting(
        5, "Non-finite steps in a row that end the run. Each is skipped.", minimum=1
    )
    recompute: str = setting(
        "auto",
        "What the backward pass computes again: `selective` is norms and feed-forward layers. "
        "`auto` is the least that fits.",
        choices=("auto", "none", "selective", "full"),
    )
    recompute_share: float | None = setting(
        None,
        "Share of the blocks that `recompute` applies to; the rest take the next lighter mode. "
        "All of them, or with `auto` the least that fits.",
        minimum=0,
        maximum=1,
    )

    def skipped(self) -> list[range]:
        ranges = [_step_range(part) for part in self.skip.split(",")] if self.skip else []
        if not all(ranges):
            raise UserError(
                f"train.skip={self.skip} is not valid. Give steps from 1 on, as FIRST-LAST with "
                "commas between: train.skip=1200-1250,3000."
            )
        return ranges

    def check_skip(self) -> None:
        """Call once `steps` is known."""
        if any(steps.stop > self.steps for steps in self.skipped()):
            raise UserError(
                f"train.skip={self.skip} reaches the end of the run, step {self.steps:,}. "
                "End it earlier, or raise train.steps."
            )

    def steps_after(self, done: int) -> list[range]:
        """What is left to train, up to `stop_at`."""
        runs, start, end = [], done + 1, min(self.stop_at or self.steps, self.steps) + 1
        for gap in sorted(self.skipped(), key=lambda gap: gap.start):
            runs.append(range(start, min(gap.start, end)))
            start = max(start, gap.stop)
        return [run for run in [*runs, range(start, end)] if run]


@dataclass
class LogConfig:
    every: int = setting(10, "Steps between log lines; 0 logs only the last.", minimum=0)
    untimed_steps: int = setting(
        3, "Warm-up steps that the closing speed figure leaves out.", minimum=0
    )
    wandb: str | None = setting(
        None, "Also log to this Weights & Biases project. Needs the `wandb` extra.", as_typed=True
    )


@dataclass
class EvalConfig:
    every: int = setting(500, "Steps between evaluations; 0 is never.", minimum=0)


@dataclass
class Config:
    recipe: str = setting("tiny", "The recipe that the other settings start from.", as_typed=True)
    seed: int = setting(0, "Decides initial weights and sample order.", minimum=0, defines_run=True)
    device: str = setting(
        "auto",
        "`auto` is the node's accelerator, if it has one.",
        choices=("auto", "cpu", "cuda", "neuron"),
    )
    compile: bool | str = setting(
        "auto", "`auto` compiles on accelerators.", choices=("auto", True, False)
    )
    replay: bool | str = setting(
        "auto",
        "Run each step as one CUDA graph. `auto` does so for a small dense model on one GPU.",
        choices=("auto", True, False),
    )
    precision: str = setting(
        "auto",
        "`auto` is fp32 on CPU, elsewhere bf16. Weights, accumulation and reduction stay fp32.",
        choices=("auto", "fp32", "bf16", "fp8"),
    )
    profile: str | None = setting(
        None, "Steps to capture with the device's profiler: `10` or `10-12`.", as_typed=True
    )
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    log: LogConfig = field(default_factory=LogConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    run: RunConfig = field(default_factory=RunConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)

    def complete(self) -> None:
        """Checks every value, and fills in those that follow from others."""
        for key, declared, value in walk(self):
            declared.check(key, value)
        self.model.complete()
        if brings_shape(self.model.pretrained) and not self.data.synthetic:
            self.data.tokenizer = self.data.tokenizer or self.model.pretrained
        self.data.check()
        self.profiled_steps()
        self.checkpoint.check()
        self.train.skipped()
        if self.checkpoint.every is None:
            self.checkpoint.every = 0 if self.data.synthetic else 500
        if self.run.dir is None:
            digest = hashlib.sha256(json.dumps(self.experiment(), sort_keys=True).encode())
            self.run.dir = f"outputs/{Path(self.recipe).name}-{digest.hexdigest()[:8]}"

    def profiled_steps(self) -> range:
        steps = _step_range(self.profile or "")
        if self.profile is not None and not steps:
            raise UserError(
                f"profile={self.profile} is not a step or a range of steps. Try profile=10-12."
            )
        return steps

    def experiment(self) -> dict[str, Any]:
        """The settings that define the run. Defaults are left out, so new keys change no hash."""
        changed = {
            # `texts`, `texts/` and `./texts` are one place.
            key: str(Path(value)) if declared.as_typed and isinstance(value, str) else value
            for key, declared, value in walk(self)
            if declared.defines_run and value != declared.default
        }
        # The other precisions differ only in rounding.
        return changed | ({"precision": "fp8"} if self.precision == "fp8" else {})

    @property
    def run_dir(self) -> Path:
        assert self.run.dir
        return Path(self.run.dir).expanduser()


def _step_range(text: str) -> range:
    """`7` or `7-9`. Anything else is empty."""
    match = re.fullmatch(r"\s*0*([1-9]\d*)\s*(?:-\s*(\d+)\s*)?", text)
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
