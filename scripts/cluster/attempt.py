"""The files through which the processes of a job talk, under `run.dir/logs/job-ID/`."""

from dataclasses import dataclass
from pathlib import Path

from ...common.files import write_atomically

_FROM_STEP = "from-step"


@dataclass(frozen=True)
class Attempt:
    """One start of a job. A requeued job keeps its id and counts its restarts."""

    job_folder: Path
    number: int

    @property
    def folder(self) -> Path:
        return self.job_folder / f"attempt-{self.number}"

    @property
    def config_file(self) -> Path:
        return self.job_folder / "config.yaml"

    @property
    def stop_file(self) -> Path:
        return self.folder / "stop"

    @property
    def status_file(self) -> Path:
        return self.folder / "status.json"

    def log_file(self, node: str) -> Path:
        return self.job_folder / f"{node}.log"

    def check_file(self, node: str) -> Path:
        """The exit code and the findings of the node's `doctor`."""
        return self.folder / node / "check.json"

    def error_file(self, node: str) -> Path:
        return self.folder / node / "error.json"

    def begin(self, saved_step: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / _FROM_STEP, str(saved_step))

    def end_job(self) -> None:
        """Whoever requeues the job by hand after this gets a fresh count of restarts."""
        for record in self.job_folder.glob(f"attempt-*/{_FROM_STEP}"):
            record.unlink()

    def fruitless(self, saved_step: int) -> int:
        """How many attempts have begun from `saved_step`, the newest checkpoint, and left it so."""
        records = self.job_folder.glob(f"attempt-*/{_FROM_STEP}")
        return sum(int(record.read_text()) == saved_step for record in records)
