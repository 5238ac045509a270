"""What FP8 and compact state cost in held-out loss, against bf16 on the same seeds.

    python benchmarks/low_precision.py                              # recipe=tiny
    python benchmarks/low_precision.py recipe=135m data.path=TEXT   # on a GPU

fp32 is the control. Any rounding sends a run down another path, so a difference means something
only if it is larger than fp32's, or has the same sign on every seed.
"""

import argparse
import statistics
import sys

from figures import Failed, train_myelin

SETTINGS = {
    "bf16": ["precision=bf16"],
    "fp32": ["precision=fp32"],
    "fp8": ["precision=fp8"],
    "compact": ["precision=bf16", "optimizer.compact=true"],
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_intermixed_args()
    losses = {}
    for name, settings in SETTINGS.items():
        words = ["optimizer=adamw", "optimizer.lr=2e-3", *arguments.overrides, *settings]
        seeded = ([*words, f"seed={seed}"] for seed in range(arguments.seeds))
        losses[name] = [train_myelin(arguments.steps, run)["eval_loss"] for run in seeded]
        changes = [own / usual - 1 for own, usual in zip(losses[name], losses["bf16"], strict=True)]
        each = (f"{x:.4f} ({change:+.2%})" for x, change in zip(losses[name], changes, strict=True))
        print(f"{name:<8}", *each, f"mean {statistics.mean(changes):+.2%}", sep="  ", flush=True)


if __name__ == "__main__":
    try:
        main()
    except Failed as failure:
        sys.exit(f"A run failed with {failure}")
