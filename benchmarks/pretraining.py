"""Training speed and peak memory of Myelin and its peers on one device, and their ratios.

    python benchmarks/pretraining.py                        # every shape for this machine
    python benchmarks/pretraining.py 1b data.seq_len=1024   # one, changed for all alike

The shapes are the recipes in recipe/. A GPU also needs `pip install torchao liger-kernel`.
"""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

from figures import DEVICE, HERE, MYELIN, PEER, Failed, json_of

_FP8 = "precision=fp8"
_ON_ONE_CARD = f"{_FP8} optimizer.compact=true train.recompute=full train.recompute_share=0.75"
_BF16_PEERS = ["torchtitan", "transformers-liger", "torchtitan-compiled"]
_CPU_PEERS = ["transformers", "transformers+tuned", "transformers-compiled+tuned"]
_CPU_PEERS += ["torchtitan", "torchtitan-compiled+tuned"]
# For each shape: the settings of Myelin's figures, and the peers.
CONTESTS = {
    "cpu": {
        "mlp": ([""], ["plain", "plain+tuned"]),
        "small-2k": ([""], _CPU_PEERS),
        "small-49k": ([""], _CPU_PEERS),
        "small-moe": ([""], ["transformers", "transformers+tuned"]),
    },
    "cuda": {
        "mlp": (["", "compile=true"], ["plain"]),
        "135m": ([""], _BF16_PEERS),
        "1b": (["", _FP8], [*_BF16_PEERS, "torchtitan-float8"]),
        "8b-8l": (["", _FP8], [*_BF16_PEERS, "torchtitan-float8"]),
        "30b-4l": ([""], ["transformers"]),
        "8b": ([_ON_ONE_CARD], ["torchtitan-compact-float8"]),
    },
}


def contest(shape: str, overrides: list[str], arguments: argparse.Namespace) -> dict[str, Any]:
    """Prints each figure as it comes. One that fails is null, and the others still run."""
    variants, peers = CONTESTS[arguments.device][shape]
    shared = [f"recipe={shape}", "data=synthetic", f"device={arguments.device}", *overrides]
    shared += [f"--windows={arguments.windows}", f"--seconds={arguments.seconds}"]
    bench = [*MYELIN, "bench", "--json", f"--config-dir={HERE}", *shared]
    commands = {f"myelin {words}".strip(): [*bench, *words.split()] for words in variants}
    commands |= {peer: [*PEER, peer, *shared] for peer in peers if re.search(arguments.peers, peer)}

    print("\n" + " ".join([shape, *overrides]), flush=True)
    figures, ours = {}, []
    for name, command in commands.items():
        try:
            figure = json_of(*command)
        except Failed as failure:
            figures[name] = None
            print(f"  {name} failed: {failure}", flush=True)
            continue
        figures[name] = figure = figure | figure.pop("results", [{}])[0]
        unit, speed = _speed(figure)
        line = f"  {name:<44}{speed['median']:>10,.0f} {unit}"
        line += f" ({speed['min']:,.0f} to {speed['max']:,.0f}), {figure['memory_gib']:.2f} GiB"
        print(line, flush=True)
        if name not in peers:
            ours.append(name)
        for own in ours if name in peers else []:
            faster = _speed(figures[own])[1]["median"] / speed["median"]
            memory = figures[own]["memory_gib"] / figure["memory_gib"]
            print(f"      {own}: {faster:.2f}x its speed, in {memory:.2f}x its memory", flush=True)
    return figures


def _speed(figure: dict[str, Any]) -> tuple[str, dict[str, float]]:
    key = "tokens_per_s" if "tokens_per_s" in figure["rates"] else "steps_per_s"
    return key.replace("_per_", "/"), figure["rates"][key]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", metavar="SHAPE | KEY=VALUE")
    parser.add_argument("--device", choices=CONTESTS, default=DEVICE)
    parser.add_argument("--peers", default="", metavar="REGEX", help="only the peers that match")
    parser.add_argument("--windows", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure there")
    arguments = parser.parse_intermixed_args()
    known = CONTESTS[arguments.device]
    shapes = [word for word in arguments.words if "=" not in word] or list(known)
    if set(shapes) - known.keys():
        parser.error(f"the shapes for {arguments.device} are {', '.join(known)}")
    overrides, figures = [word for word in arguments.words if "=" in word], {}
    for shape in shapes:
        figures[shape] = contest(shape, overrides, arguments)
        if arguments.json:
            arguments.json.write_text(json.dumps(figures, indent=2))
    return int(any(None in each.values() for each in figures.values()))


if __name__ == "__main__":
    sys.exit(main())
