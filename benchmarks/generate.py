"""Greedy generation beside `transformers`', in alternating turns: python benchmarks/generate.py"""

import argparse
import statistics
import time

import torch
import transformers

from myelin.data.tokenizer import load_tokenizer
from myelin.models.sampling import Sampling
from myelin.trainer.saved.comparison import PROMPT
from myelin.trainer.saved.loaded import Saved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--turns", type=int, default=4)
    arguments = parser.parse_args()

    (prompt,), count = load_tokenizer(arguments.model).encode([PROMPT]), arguments.tokens
    length = len(prompt) + count
    ours = Saved(arguments.model).load(length, torch.device("cpu"))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    theirs.generation_config = transformers.GenerationConfig(max_new_tokens=count)

    def generate_theirs(cache: str) -> list[int]:
        ids = theirs.generate(torch.tensor([prompt]), cache_implementation=cache)
        return ids[0, len(prompt) :].tolist()

    contenders = {
        "myelin": lambda: list(Sampling().continuation(ours, prompt, count)),
        "transformers, dynamic cache": lambda: generate_theirs("dynamic"),
        "transformers, static cache": lambda: generate_theirs("static"),
    }
    expected, speeds = generate_theirs("dynamic"), {name: [] for name in contenders}
    for _ in range(arguments.turns):
        for name, generate in contenders.items():
            start = time.perf_counter()
            assert generate() == expected, f"{name} wrote other tokens"
            speeds[name].append(count / (time.perf_counter() - start))
    print(f"{len(prompt)} tokens in, {count} out; fp32, eager, {torch.get_num_threads()} threads")
    for name, runs in speeds.items():
        spread = f"{min(runs):.1f} to {max(runs):.1f}"
        print(f"{name:<30}{statistics.median(runs):6.1f} tokens/s ({spread})")


if __name__ == "__main__":
    main()
