"""How long Myelin keeps you waiting, beside a bare `import torch`: python benchmarks/start_up.py"""

import statistics
import subprocess
import sys
import tempfile
import time

from figures import MYELIN

ROUNDS = 5  # after one that fills the file cache


def seconds_until(mark: str, *command: str) -> float:
    """From starting the process to the first line of its output that begins with `mark`."""
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout or [] if line.startswith(mark))
        seconds = time.perf_counter() - started
        process.communicate()
    return seconds


def one_round() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        return {
            "myelin --help": seconds_until("usage", *MYELIN, "--help"),
            "import torch": seconds_until("in", sys.executable, "-uc", "import torch; print('in')"),
            "recipe=mlp, to the end of its first step": seconds_until(
                "step", *MYELIN, "train", "recipe=mlp", f"run.dir={folder}"
            ),
        }


if __name__ == "__main__":
    _, *rounds = (one_round() for _ in range(ROUNDS + 1))
    for name in rounds[0]:
        times = [each[name] for each in rounds]
        print(f"{name:<42}{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")
