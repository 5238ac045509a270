"""Runs one figure in a process of its own. Free of torch, so it adds nothing to a child's peak."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
DEVICE = "cuda" if shutil.which("nvidia-smi") else "cpu"
MYELIN = [sys.executable, "-m", "myelin.scripts"]
PEER = [sys.executable, str(HERE / "peers.py")]


class Failed(Exception):
    """With the end of what the process said."""


def output_of(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Failed("\n".join([f"exit code {done.returncode}", *done.stderr.splitlines()[-12:]]))
    return done.stdout


def json_of(*command: str) -> dict[str, Any]:
    """A native library may have printed before it."""
    output = "\n" + output_of(*command)
    return json.loads(output[output.rindex("\n{") :])


def train_myelin(steps: int, settings: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        length = [f"train.steps={steps}", f"eval.every={steps}", "log.every=0"]
        aside = ["checkpoint.every=0", f"run.dir={folder}", f"--config-dir={HERE}"]
        output_of(*MYELIN, "train", *settings, *length, *aside)
        _, last = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return {"seconds": (steps - 1) / last["steps_per_s"], "eval_loss": last["eval_loss"]}
