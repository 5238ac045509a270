"""The `checkpoint` and `run` sections."""

import re
from dataclasses import dataclass

from ...common.errors import UserError
from ...common.settings import setting


@dataclass
class CheckpointConfig:
    every: int | None = setting(
        None, "Steps between saves; 0 is never. 500, or never on synthetic data.", minimum=0
    )
    keep: int = setting(3, "How many of the newest checkpoints to keep.", minimum=1)
    keep_every: int = setting(
        0, "Steps between milestones: checkpoints that are kept for good. 0 is none.", minimum=0
    )
    mirror: str | None = setting(
        None,
        "`s3://BUCKET/PREFIX` that keeps a copy of the checkpoints. A run folder that is behind "
        "it resumes from there.",
        as_typed=True,
    )

    def check(self) -> None:
        if self.mirror and not re.match(r"s3://[^/]+", self.mirror):
            raise UserError(
                f"checkpoint.mirror={self.mirror} is not valid. Write s3://BUCKET/PREFIX."
            )


@dataclass
class RunConfig:
    dir: str | None = setting(
        None, "The run folder. `outputs/<recipe>-<hash of the experiment>`.", as_typed=True
    )
    hang_seconds: float = setting(
        300,
        "End a job of several ranks after this long without a step, or five times its slowest "
        "step if that is longer. Compiling and saving get ten times as long. 0 is never.",
        minimum=0,
    )
