"""`myelin plan`'s peak memory beside that of real runs on this machine.

    python benchmarks/plan_memory.py [OVERRIDES, such as device=cuda cluster.instance=p5.48xlarge]

On CPU a run reports its process's peak, so that of a run with next to no tensors is taken off.
Each is run twice: with malloc giving freed memory back, and keeping it, as Myelin does for speed.
"""

import json
import os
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


# Python runs this at the start of every rank. Myelin leaves an unknown malloc alone.
HIDE_GLIBC = "import platform; platform.libc_ver = lambda *_: ('', '')"


def myelin(words: list[str], variables: dict[str, str]) -> str:
    command = [sys.executable, "-c", "from myelin.scripts.cli import main; main()", *words]
    return subprocess.check_output(command, env=os.environ | variables, text=True)


def measured_gib(overrides: list[str], gives_back: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(HIDE_GLIBC)
        path = os.pathsep.join([folder, *sys.path])
        variables = {"PYTHONPATH": path, "MALLOC_MMAP_THRESHOLD_": "65536"} if gives_back else {}
        myelin(["train", *overrides, f"run.dir={folder}/run"], variables)
        lines = Path(folder, "run/metrics.jsonl").read_text().splitlines()
    return json.loads(lines[-1])["memory_gib"]


def main() -> None:
    device, empty = sys.argv[1:] or ["device=cpu"], {}
    for name, (ranks, case) in CASES.items():
        shared = [*SHARED.split(), *device, f"cluster.ranks_per_node={ranks}"]
        if ranks not in empty:
            empty[ranks] = measured_gib([*shared, "data.seq_len=2"], gives_back=True)
        overrides = [*shared, *case.split()]
        planned = json.loads(myelin(["plan", "--json", *overrides], {}))["memory"]["peak"] / 2**30
        in_use, kept = (measured_gib(overrides, back) - empty[ranks] for back in (True, False))
        print(
            f"{name}: planned {planned:.3f} GiB, measured {in_use:.3f} "
            f"({planned / in_use - 1:+.1%}), keeping freed memory {kept:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
