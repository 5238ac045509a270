"""`myelin plan`'s peak memory beside that of real runs on this machine.

    python benchmarks/plan_memory.py [OVERRIDES, such as device=cuda cluster.instance=p5.48xlarge]

A run reports its process's peak on CPU, so that of a run with next to no tensors is taken off.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

SHARED = "data=synthetic train.steps=1 train.global_batch=8 train.micro_batch=4"
LONG = "data.seq_len=512 model.config.hidden_size=256 model.config.intermediate_size=768"
LONG += " model.config.num_hidden_layers=12"
WIDE = "data.seq_len=32 model.config.hidden_size=1024 model.config.intermediate_size=2816"
WIDE += " model.config.num_hidden_layers=8"
CASES = {
    "mostly activations": (1, LONG),
    "mostly weights": (1, WIDE),
    "mostly weights, FSDP 2": (2, f"{WIDE} parallel.reshard=true"),
    "mostly activations, TP 2": (2, f"{LONG} parallel.tp=2"),
}


def myelin(*words: str) -> str:
    command = [sys.executable, "-c", "from myelin.scripts.cli import main; main()", *words]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def measured_gib(overrides: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        myelin("train", *overrides, f"run.dir={folder}")
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return json.loads(lines[-1])["memory_gib"]


def main() -> None:
    device, empty = sys.argv[1:] or ["device=cpu"], {}
    for name, (ranks, case) in CASES.items():
        shared = [*SHARED.split(), *device, f"cluster.ranks_per_node={ranks}"]
        if ranks not in empty:
            empty[ranks] = measured_gib([*shared, "data.seq_len=2"])
        planned = json.loads(myelin("plan", "--json", *shared, *case.split()))["memory"]["peak"]
        planned /= 2**30
        measured = measured_gib([*shared, *case.split()]) - empty[ranks]
        error = planned / measured - 1
        print(f"{name}: planned {planned:.3f} GiB, measured {measured:.3f} ({error:+.1%})")


if __name__ == "__main__":
    main()
