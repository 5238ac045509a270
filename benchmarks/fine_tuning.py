"""Real tokens/s of fine-tuning on the CPU: Myelin, the transformers Trainer, and TRL with packing.

    python benchmarks/fine_tuning.py

Each trains every weight of one model, in fp32 with AdamW, for one epoch of the same conversations,
in a process of its own. Only the steps are timed, and padding is not counted as tokens.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQ_LEN = 512
BATCH = 8  # conversations in a step: the Trainer's default
WORDS = "the ship left port at dawn with a crew of ten and came home in spring full of tea"


def write_conversations(folder: Path, count: int) -> list[int]:
    """Lengths are log-normal, as in chat logs. Returns the tokens of each conversation."""
    from transformers import AutoTokenizer

    tokenizer, random = AutoTokenizer.from_pretrained(MODEL), np.random.default_rng(0)
    records, encoded = [], []
    for length in random.lognormal(math.log(100), 0.9, count).clip(9, SEQ_LEN - 40).astype(int):
        question, answer = np.split(random.choice(WORDS.split(), length), [length // 3])
        prompt = [{"role": "user", "content": " ".join(question)}]
        completion = [{"role": "assistant", "content": " ".join(answer)}]
        records.append({"prompt": prompt, "completion": completion})
        ids = tokenizer.apply_chat_template(prompt + completion)["input_ids"]
        start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
        encoded.append({"input_ids": ids, "labels": [-100] * start + ids[start:]})
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    (folder / "encoded.json").write_text(json.dumps(encoded))
    return [len(row["input_ids"]) for row in encoded]


def time_myelin(folder: Path, rows: int) -> float:
    settings = f"model.pretrained={MODEL} data.seq_len={SEQ_LEN} data.held_out=0 device=cpu "
    settings += f"train.epochs=1 train.global_batch={rows} log.every=1 checkpoint.every=0"
    paths = [f"data.path={folder / 'chats.jsonl'}", f"run.dir={folder / 'run'}"]
    command = [sys.executable, "-m", "myelin.trainer", "recipe=sft", *settings.split(), *paths]
    subprocess.run(command, check=True, stdout=sys.stderr)
    lines = (folder / "run/metrics.jsonl").read_text().splitlines()
    return sum(1 / json.loads(line)["steps_per_s"] for line in lines)


def time_trainer(folder: Path, rows: int, sampling: str) -> float:
    import transformers as hf

    trainer = hf.Trainer(
        hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
        hf.TrainingArguments(
            per_device_train_batch_size=BATCH, train_sampling_strategy=sampling, **_shared(folder)
        ),
        hf.DataCollatorForSeq2Seq(hf.AutoTokenizer.from_pretrained(MODEL)),
        json.loads((folder / "encoded.json").read_text()),
    )
    return _time_steps(trainer)


def time_trl(folder: Path, rows: int) -> float:
    import datasets
    import transformers as hf
    import trl

    records = [json.loads(line) for line in (folder / "chats.jsonl").read_text().splitlines()]
    trainer = trl.SFTTrainer(
        hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
        trl.SFTConfig(
            packing=True,
            max_length=SEQ_LEN,
            # It joins a batch into one sequence, whose attention would grow with its square.
            per_device_train_batch_size=1,
            gradient_accumulation_steps=rows,
            **_shared(folder),
        ),
        train_dataset=datasets.Dataset.from_list(records),
    )
    return _time_steps(trainer)


def _shared(folder: Path) -> dict[str, Any]:
    """The peers' quickest settings on a CPU."""
    return {
        "output_dir": str(folder / "peer"),
        "num_train_epochs": 1,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _time_steps(trainer: Any) -> float:
    from transformers import TrainerCallback

    from myelin.trainer.backends.cpu import tune_process

    marks = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            marks.append(time.perf_counter())

        on_step_end = on_step_begin

    tune_process()  # the allocator and matmul settings of Myelin's CPU backend
    trainer.add_callback(Clock())
    trainer.train()
    return marks[-1] - marks[0]


CONTENDERS = {
    "myelin": time_myelin,
    "trainer": partial(time_trainer, sampling="random"),
    "trainer-grouped": partial(time_trainer, sampling="group_by_length"),
    "trl-packed": time_trl,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=24)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    options = parser.parse_args()
    rates = {}
    with tempfile.TemporaryDirectory() as folder:
        lengths = write_conversations(Path(folder), options.conversations)
        rows = round(BATCH * np.mean(lengths) / SEQ_LEN)  # about the same tokens a step
        for name in options.only:
            with ProcessPoolExecutor(1, get_context("fork")) as process:
                seconds = process.submit(CONTENDERS[name], Path(folder), rows).result()
            rates[name] = sum(lengths) / seconds
    spread = f"{min(lengths)} to {max(lengths)} tokens"
    print(f"{len(lengths)} conversations of {spread}, {sum(lengths):,} in all")
    for name, rate in rates.items():
        ratio = f"  Myelin is {rates['myelin'] / rate:.2f}x" if "myelin" in rates else ""
        print(f"{name:16} {rate:7.1f} tokens/s{ratio}")


if __name__ == "__main__":
    main()
