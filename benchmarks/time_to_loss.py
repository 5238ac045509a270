"""How much sooner Myelin with Muon reaches the held-out loss of a peer with tuned AdamW.

    python benchmarks/time_to_loss.py                  # CPU: recipe=tiny against transformers
    python benchmarks/time_to_loss.py data.path=TEXT   # GPU: 135m against compiled torchtitan

The peer trains at each learning rate, and its best loss is the goal. Myelin then trains for ever
more steps until it gets there. Every run has a whole schedule, the same batches and the same
held-out text. Only training is timed, without the first step, which compiles.
"""

import argparse
import sys

from figures import DEVICE, PEER, Failed, json_of, train_myelin

# The recipe, the peer, its steps and learning rates, and Myelin's settings.
CONTESTS = {
    "cpu": ("tiny", "transformers", 500, [1e-3, 2e-3, 4e-3], ["optimizer.lr=8e-3"]),
    "cuda": ("135m", "torchtitan-compiled", 600, [7e-4, 1.5e-3, 4e-3], ["optimizer.lr=4e-3"]),
}
SHARES = [0.4, 0.45, 0.5, 0.55, 0.6, 0.7, 0.85, 1]  # of the peer's steps


def show(name: str, steps: int, run: dict[str, float]) -> dict[str, float]:
    print(f"{name:<44}{steps:>6} steps {run['seconds']:8.1f} s  loss {run['eval_loss']:.4f}")
    sys.stdout.flush()
    return run


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for both")
    parser.add_argument("--device", choices=CONTESTS, default=DEVICE)
    parser.add_argument("--peer", help="one of those in peers.py")
    parser.add_argument("--steps", type=int, help="of the peer")
    parser.add_argument("--rates", type=float, nargs="+", help="the peer's learning rates")
    parser.add_argument("--shares", type=float, nargs="+", default=SHARES, help="of its steps")
    parser.add_argument("--myelin", nargs="+", default=[], metavar="KEY=VALUE", help="for it alone")
    arguments = parser.parse_intermixed_args()
    recipe, peer, steps, rates, ours = CONTESTS[arguments.device]
    peer, steps = arguments.peer or peer, arguments.steps or steps
    shared = [f"recipe={recipe}", f"device={arguments.device}", *arguments.overrides]

    runs = []
    for rate in arguments.rates or rates:
        run = json_of(*PEER, peer, *shared, f"train.steps={steps}", f"optimizer.lr={rate}")
        runs.append(show(f"{peer}, AdamW, lr {rate:g}", steps, run))
    # A run that diverged must not set the goal, and NaN would upset `min`.
    goal = min((run for run in runs if run["eval_loss"] >= 0), key=lambda run: run["eval_loss"])
    for fewer in (round(share * steps) for share in arguments.shares):
        run = train_myelin(fewer, [*shared, "optimizer=muon", *ours, *arguments.myelin])
        if show("myelin, Muon", fewer, run)["eval_loss"] <= goal["eval_loss"]:
            print(f"Myelin got there {goal['seconds'] / run['seconds']:.2f}x sooner.")
            return 0
    print("Myelin did not get there.")
    return 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failed as failure:
        sys.exit(f"A run failed with {failure}")
