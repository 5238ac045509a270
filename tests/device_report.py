"""`make test-device`: checks this node's accelerators against its CPU, and writes a report.

Each check runs in fresh processes, so that one crash does not hide the other results.
"""

import argparse
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from myelin.trainer.backends.choice import choose_backend
from myelin.trainer.control.exits import reporting_mistakes
from myelin.trainer.reporting.records import read_metrics

HOUR = 3600  # a first compilation on Trainium is slow


@dataclass(frozen=True)
class Node:
    device: str
    devices: int
    is_quick: bool  # small sizes and few cases, to try this script itself

    @property
    def ranks(self):
        """At most one Trainium chip's."""
        return next(count for count in (4, 2, 1) if count <= self.devices)

    def myelin(self, *words):
        from tests.support.ranks import myelin

        env = {"STANDIN_DEVICES": self.devices}
        return myelin(*words, f"device={self.device}", env=env, timeout=4 * HOUR).output


def doctor(node):
    return node.myelin("doctor", *["--size", "64"] * node.is_quick)


def equivalence(node):
    """Every gradient of two steps against one CPU process, in fp32 and then on the fast path."""
    from tests.support.ranks import run_ranks
    from tests.support.steps import MOE, observe, relative_error

    fast = "data.seq_len=2048 model.config.head_dim=64 model.config.initializer_range=0.02"
    eager, compiled = "compile=false", "compile=true"
    cases = [("", eager, 1e-4), ("", compiled, 1e-4)]
    if not node.is_quick:
        cases += [(MOE, compiled, 1e-4), (fast, f"{compiled} precision=bf16", 5e-2)]
        if node.ranks > 1:
            layouts = ("replicate=2", "tp=2", "cp=2", "traced=true")
            cases += [("", f"{compiled} parallel.{layout}", 1e-4) for layout in layouts]
            cases += [(MOE, f"{compiled} parallel.ep=2", 1e-4)]

    lines, passed = [], True
    for model, layout, tolerance in cases:
        model = f"optimizer=sgd {model}"
        (wanted,) = run_ranks(1, observe, [model])[0].values()
        try:
            arguments = [f"{model} {layout}"], node.device
            (run,) = run_ranks(node.ranks, observe, *arguments, timeout=HOUR)[0].values()
        except AssertionError as crash:
            lines.append(f"FAILED: {model} {layout}\n{tail(str(crash), 30)}")
            passed = False
            continue
        error, name = max(
            (relative_error(ours[2][name], gradient), name)
            for ours, theirs in zip(run["steps"], wanted["steps"], strict=True)
            for name, gradient in theirs[2].items()
        )
        passed &= error < tolerance
        lines.append(f"{error:.1e} (limit {tolerance:g}) at {name}: {model} {layout}")
    assert passed, "\n".join(lines)
    return "\n".join(lines)


def _compare_kernels(device_name, length):
    from importlib import import_module

    import torch

    from myelin.trainer.backends.neuron_attention import KERNELS, Call, disagreement
    from myelin.trainer.world import World

    backend = choose_backend(device_name)
    device = backend.start(World())
    kernels = {"default": backend.kernels.attention}
    if device_name == "neuron":
        kernels = {name: import_module(name).attention for name in KERNELS}
    elif device_name == "cuda":
        kernels["flex"] = import_module("myelin.models.kernels.flex").document_attention
    call = Call(1, 8, 2, length, 128, torch.bfloat16)  # one rank of llama8b under TP 4
    return {name: disagreement(backend.compile(k), call, device) for name, k in kernels.items()}


def kernel(node):
    """Attention with document bounds: its output and gradients."""
    from tests.support.ranks import run_ranks

    length = 512 if node.is_quick else 8192
    (problems,) = run_ranks(1, _compare_kernels, node.device, length, timeout=HOUR)
    assert not any(problems.values()), problems
    return "\n".join(f"{name} agrees at {length} tokens" for name in problems)


def resume(node):
    """A stopped and resumed run repeats an unbroken one, and compiles nothing late."""
    from tests.support.steps import SMALL

    words = [*SMALL, "train.steps=6", "log.every=1", "checkpoint.every=2", "precision=fp32"]
    words.append(f"cluster.ranks_per_node={node.ranks}")
    with tempfile.TemporaryDirectory() as folder:
        launches = [("whole", "null"), ("parts", 3), ("parts", "null")]
        outputs = [
            node.myelin("train", *words, f"run.dir={folder}/{run}", f"train.stop_at={stop}")
            for run, stop in launches
        ]
        whole, parts = (
            [row["loss"] for row in read_metrics(Path(folder, run))] for run in ("whole", "parts")
        )
    assert "resuming after step 3" in outputs[2], outputs[2]
    assert not any("after warm-up" in output for output in outputs), "\n".join(outputs)
    difference = max(abs(a - b) / a for a, b in zip(whole, parts, strict=True))
    assert difference < 1e-5, (whole, parts)
    return f"{outputs[2]}\nThe losses differ by at most {difference:.1e}."


def benchmark(node):
    if node.is_quick:
        return node.myelin("bench", "mlp", "--windows", "1", "--seconds", "0.01", "precision=fp32")
    recipe = "llama8b" if node.devices >= 8 else "llama1b"
    runs = [[], [recipe, f"train.global_batch={node.devices}"]]
    if node.devices > 1:
        runs.append([*runs[1], "parallel.traced=true"])
    return "\n".join(
        f"$ myelin bench {' '.join(run)}\n{node.myelin('bench', *run)}" for run in runs
    )


CHECKS = {check.__name__: check for check in (doctor, equivalence, kernel, resume, benchmark)}


def tail(text, count):
    return "\n".join(text.strip().splitlines()[-count:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--report", type=Path, default=Path("outputs/device-report.md"))
    parser.add_argument("--quick", action="store_true", help="small sizes and few cases")
    arguments = parser.parse_args()
    backend = choose_backend("auto")  # which also sets the variables that the checks inherit
    if backend.name == "cpu":
        sys.exit("This node has no Neuron device or GPU. `make test` is for CPUs.")
    node = Node(backend.name, backend.device_count(), arguments.quick)

    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    sections, failed = [f"# Myelin on {node.devices} x {node.device}, {time.strftime('%F')}"], []
    for name in arguments.only:
        print(f"{name}...", end=" ", flush=True)
        started = time.monotonic()
        try:
            text = CHECKS[name](node)
        except Exception:
            text = traceback.format_exc()
            failed.append(name)
        verdict = (
            f"{'FAILED' if name in failed else 'passed'} in {time.monotonic() - started:.0f} s"
        )
        print(verdict, flush=True)
        sections.append(f"## {name}: {verdict}\n\n```\n{tail(text, 300)}\n```")
        arguments.report.write_text("\n\n".join(sections) + "\n")
    print(f"Please send us {arguments.report}. It names this host and some of its folders.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    with reporting_mistakes():
        main()
