"""Drives the real Slurm that `local-slurm` starts."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

_TOOLS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter", "pgrep")
_ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
_PATIENCE_SECONDS = 600


@contextmanager
def local_slurm(nodes):
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    if missing := [tool for tool in _TOOLS if not shutil.which(tool, path=path)]:
        pytest.skip(f"needs Slurm, munge and iproute2; {', '.join(missing)} not found")
    if os.geteuid() or subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        pytest.skip("needs root, to give each Slurm node its own namespaces")
    # Sockets need a short path. Closing the script's input takes the cluster down.
    with (
        tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder,
        subprocess.Popen(
            ["bash", Path(__file__).with_name("local-slurm"), folder, str(nodes)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        ) as process,
    ):
        try:
            assert process.stdout.readline() == b"ready\n"
            yield Slurm(Path(folder))
        finally:
            for log in sorted(Path(folder).glob("log/*")):  # shown if the test fails
                lines = [line for line in log.read_text().splitlines() if "pmix" not in line]
                print(f"--- {log.name}", *lines[-15:], sep="\n")


@dataclass
class Slurm:
    folder: Path

    def run(self, *command, host="head", stdin="", check=True):
        done = subprocess.run(
            [self.folder / f"on-{host}", *map(str, command)],
            input=stdin,
            capture_output=True,
            text=True,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def myelin(self, *words, **options):
        main = "from myelin.scripts.cli import main; main()"
        return self.run(sys.executable, "-c", main, *words, **options)

    def submit(self, *words):
        """The job that trains, as the command names it and its log."""
        output = self.myelin("submit", "cluster.instance=cpu", *words).stdout
        job = Job(self, re.findall(r"Submitted job (\d+) on", output)[0])
        return job, output

    def crash(self, node):
        os.kill(int((self.folder / f"{node}.pid").read_text()), signal.SIGKILL)


@dataclass
class Job:
    slurm: Slurm
    id: str

    def __getitem__(self, field):
        shown = self.slurm.run("scontrol", "show", "job", self.id).stdout
        return re.search(rf"(?<!\S){field}=(\S*)", shown)[1]

    def until(self, condition):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not condition():
            if self["JobState"] in _ENDED or time.monotonic() > deadline:
                assert condition(), f"the job is {self['JobState']}"
            time.sleep(0.5)

    def end(self):
        """Waits for the job to end, and returns how it did and how often it was restarted."""
        self.until(lambda: self["JobState"] in _ENDED)
        return self["JobState"], int(self["Restarts"])
