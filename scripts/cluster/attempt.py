"""The files through which the processes of a job talk, under `run.dir/logs/job-ID/`."""

from pathlib import Path


class Attempt:
    """One start of a job. A requeued job keeps its id and counts its restarts."""

    def __init__(self, job_folder: Path, number: int) -> None:
        self.job_folder, self.number = job_folder, number
        self.folder = job_folder / f"attempt-{number}"
        self.config_file = job_folder / "config.yaml"
        self.stop_file, self.status_file = self.folder / "stop", self.folder / "status.json"

    def log_file(self, node: str) -> Path:
        return self.job_folder / f"{node}.log"

    def check_file(self, node: str) -> Path:
        """The exit code and the findings of the node's `doctor`."""
        return self.folder / node / "check.json"

    def error_file(self, node: str) -> Path:
        return self.folder / node / "error.json"

    def begin(self, saved_step: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / f"from-step-{saved_step}").touch()

    def fruitless(self, saved_step: int) -> int:
        """How many attempts have begun from `saved_step`, the newest checkpoint, and left it so."""
        return len(list(self.job_folder.glob(f"attempt-*/from-step-{saved_step}")))

    def end_job(self) -> None:
        """Whoever requeues the job by hand after this gets a fresh count of restarts."""
        for mark in self.job_folder.glob("attempt-*/from-step-*"):
            mark.unlink()
