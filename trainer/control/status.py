"""`status.json`: how a run stands or how it ended, for people and batch scripts. Free of torch."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...common.files import write_atomically

STATUS, FORMAT = "status.json", 1
# A batch script's own copy. It also gets the mistakes that must not touch the run folder.
STATUS_FILE = "MYELIN_STATUS_FILE"
_FAILED = ("mistake", "crashed")


@dataclass
class Status:
    """`state` is running, finished, stopped, mistake or crashed."""

    state: str = "running"
    reason: str = ""
    step: int = 0  # the last one done
    resumed_from: int = 0
    saved_step: int = 0

    def end(self, steps: int, reason: str) -> None:
        self.state, self.reason = ("finished", "") if self.step >= steps else ("stopped", reason)

    def write(self, run_dir: Path | None, afresh: bool = False) -> None:
        """The first failure is the cause of the others, so only a fresh start replaces it."""
        fields = {"format": FORMAT, **asdict(self)}
        for name in filter(None, (os.environ.get(STATUS_FILE), run_dir and run_dir / STATUS)):
            if afresh or read_status(Path(name)).get("state") not in _FAILED:
                write_atomically(Path(name), json.dumps(fields) + "\n")


def read_status(file: Path) -> dict[str, Any]:
    try:
        return {**json.loads(file.read_bytes())}
    except (OSError, ValueError, TypeError):
        return {}


def record_early_mistake(error: Exception) -> None:
    with suppress(OSError):  # the message matters more
        Status("mistake", str(error)).write(None)
