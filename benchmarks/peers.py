"""The trainers that Myelin is compared with. Each is built from a Myelin config, for the same work.

    python benchmarks/peers.py torchtitan-compiled recipe=1b data=synthetic

prints one figure as JSON: the speed on synthetic data, or else the time and held-out loss of the
whole run. `pretraining.py` and `time_to_loss.py` run it, in a fresh process for each figure.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from myelin.common.units import GIB
from myelin.data.samples import Data, Samples
from myelin.models.build import build_model
from myelin.trainer.backends.base import Backend
from myelin.trainer.backends.choice import choose_backend
from myelin.trainer.backends.cpu import tune_process
from myelin.trainer.backends.node import versions
from myelin.trainer.bench.timing import Result, Timer, repeated
from myelin.trainer.config import Config
from myelin.trainer.control.exits import exit_now, reporting_mistakes
from myelin.trainer.control.spawn import rank_environments
from myelin.trainer.inputs import open_data, open_tokenizer
from myelin.trainer.optim.schedule import lr_factor
from myelin.trainer.settings.compose import compose
from myelin.trainer.setup import _BYTE_VOCABULARY
from myelin.trainer.world import World

Batch = list[tuple[Tensor, Tensor]]  # the inputs and targets of each micro-batch of a step


class Peer:
    model: nn.Module
    optimizer: Any

    def __init__(self, config: Config, fields: dict[str, Any], device: str) -> None:
        """`fields` are those of the model's `config.json`."""
        self.config, self.device, self.batch_device = config, device, device
        self.autocast = partial(torch.autocast, device, torch.bfloat16, enabled=device != "cpu")

    def step(self, batch: Batch) -> None:
        raise NotImplementedError

    def logits(self, inputs: Tensor) -> Tensor:
        return self.model(inputs)


class PlainMlp(Peer):
    def __init__(self, config: Config, fields: dict[str, Any], device: str) -> None:
        super().__init__(config, fields, device)
        width, depth = fields["hidden_size"], fields["num_hidden_layers"]
        layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
        self.model = nn.Sequential(*layers[:-1]).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), config.optimizer.lr)

    def step(self, batch: Batch) -> None:
        self.optimizer.zero_grad()
        for inputs, targets in batch:
            mse_loss(self.model(inputs), targets).backward()
        self.optimizer.step()


class Transformers(Peer):
    """The loop that people write around a transformers model: SDPA, fused AdamW, clipping."""

    def __init__(
        self, config: Config, fields: dict[str, Any], device: str, helped_by: str = ""
    ) -> None:
        super().__init__(config, fields, device)
        import transformers as hf

        if helped_by == "liger":
            from liger_kernel.transformers import apply_liger_kernel_to_llama

            apply_liger_kernel_to_llama()
        with torch.device(device):
            shape = hf.AutoConfig.for_model(**fields, use_cache=False)
            self.model = hf.AutoModelForCausalLM.from_config(shape, dtype=torch.float32)
        if helped_by == "compile":
            self.model.compile()
        weights, settings = list(self.model.parameters()), config.optimizer
        groups = [
            {"params": [w for w in weights if w.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [w for w in weights if w.ndim < 2], "weight_decay": 0.0},
        ]
        betas = settings.beta1, settings.beta2
        self.optimizer = torch.optim.AdamW(groups, settings.lr, betas, settings.eps, fused=True)

    def step(self, batch: Batch) -> None:
        self.optimizer.zero_grad()
        for inputs, targets in batch:
            with self.autocast():
                loss = self.model(inputs, labels=targets, shift_labels=targets).loss
            (loss / len(batch)).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), self.config.optimizer.clip)
        self.optimizer.step()

    def logits(self, inputs: Tensor) -> Tensor:
        return self.model(inputs).logits


class Torchtitan(Peer):
    """Its own `Trainer.train_step`, with a train spec that supplies the shape."""

    def __init__(
        self, config: Config, fields: dict[str, Any], device: str, options: str = ""
    ) -> None:
        super().__init__(config, fields, device)
        self.batch_device = "cpu"  # it counts targets there, then moves them
        os.environ.update(rank_environments(World(), 1)[0])
        if device == "cpu":
            _let_torchtitan_use_the_cpu()
            options += " --training.mixed_precision_param=float32"
        else:  # it would forget the peak at each log line
            torch.cuda.reset_peak_memory_stats = lambda *_: None
        from torchtitan.config import ConfigManager
        from torchtitan.models.llama3 import TransformerModelArgs
        from torchtitan.protocols.train_spec import get_train_spec, register_train_spec
        from torchtitan.train import Trainer

        width, ffn_width = fields["hidden_size"], fields["intermediate_size"]
        shape = TransformerModelArgs(
            dim=width,
            n_layers=fields["num_hidden_layers"],
            n_heads=fields["num_attention_heads"],
            n_kv_heads=fields["num_key_value_heads"],
            vocab_size=fields["vocab_size"],
            ffn_dim_multiplier=ffn_width / (3 * width),  # gives a little less, which is rounded up
            multiple_of=ffn_width,
        )
        unused = dict.fromkeys(["build_tokenizer_fn", "build_dataloader_fn", "state_dict_adapter"])
        spec = replace(get_train_spec("llama3"), model_args={"shape": shape}, **unused)
        register_train_spec("peer", spec)
        self.folder = tempfile.TemporaryDirectory()
        settings = config.optimizer
        options += (
            f" --model.name=peer --model.flavor=shape --training.seq_len={config.data.seq_len}"
            f" --training.local_batch_size={_micro_batch(config)} --debug.seed={config.seed}"
            f" --training.global_batch_size={config.train.global_batch} --training.steps=1000000"
            f" --training.max_norm={settings.clip} --optimizer.weight_decay={settings.weight_decay}"
            f" --optimizer.beta1={settings.beta1} --optimizer.beta2={settings.beta2}"
            f" --optimizer.lr={settings.lr} --metrics.log_freq=10"
        )
        words = [*options.split(), f"--job.dump_folder={self.folder.name}"]
        self.trainer = Trainer(ConfigManager().parse_args(words))
        (self.model,), (self.optimizer,) = self.trainer.model_parts, self.trainer.optimizers

    def step(self, batch: Batch) -> None:
        self.trainer.step += 1
        self.trainer.gc_handler.run(self.trainer.step)
        pairs = (({"input": inputs}, targets) for inputs, targets in batch)
        self.trainer.train_step(self.trainer.batch_generator(pairs))


def _let_torchtitan_use_the_cpu() -> None:
    """It asks its device for a name and for memory statistics, which `torch.cpu` lacks."""
    torch._utils._get_available_device_type = lambda: "cpu"
    answers = {
        "get_device_name": "cpu",
        "get_device_properties": SimpleNamespace(total_memory=GIB),
        "current_device": 0,
        "memory_stats": {},
        "reset_peak_memory_stats": None,
        "empty_cache": None,
    }
    for name, answer in answers.items():
        setattr(torch.cpu, name, lambda *_, answer=answer: answer)


def _torchtitan(*options: str) -> Callable[..., Peer]:
    return partial(Torchtitan, options=" ".join(options))


_RECOMPUTE = "--activation_checkpoint.mode="
_COMPILED = "--compile.enable"
_FLOAT8 = "--model.converters=quantize.linear.float8 --quantize.linear.float8.filter_fqns=output"
_BF16_STATE = "--training.dtype=bfloat16"
PEERS: dict[str, Callable[..., Peer]] = {
    "plain": PlainMlp,
    "transformers": Transformers,
    "transformers-liger": partial(Transformers, helped_by="liger"),
    "transformers-compiled": partial(Transformers, helped_by="compile"),
    # As its Llama 3 8B recipe ships.
    "torchtitan": _torchtitan(
        _RECOMPUTE + "selective", "--activation_checkpoint.selective_ac_option=op"
    ),
    "torchtitan-compiled": _torchtitan(_COMPILED, _RECOMPUTE + "none"),
    "torchtitan-float8": _torchtitan(_COMPILED, _RECOMPUTE + "none", _FLOAT8),
    "torchtitan-compact-float8": _torchtitan(_COMPILED, _RECOMPUTE + "full", _BF16_STATE, _FLOAT8),
}
TUNED = "+tuned"  # after a peer's name: lends it the allocator and matmul settings of Myelin's CPU


def _micro_batch(config: Config) -> int:
    return config.train.micro_batch or config.train.global_batch


def read(samples: Samples, indices: range, peer: Peer) -> Batch:
    """Batches are read ahead of the timing, so a peer's loader costs nothing."""
    arrays = samples.read(indices).arrays
    tensors = (
        torch.from_numpy(arrays[name]).to(peer.batch_device) for name in ("inputs", "targets")
    )
    tensors = (rows if rows.is_floating_point() else rows.long() for rows in tensors)
    return list(zip(*(rows.split(_micro_batch(peer.config)) for rows in tensors), strict=True))


def batches(data: Data, steps: int, peer: Peer) -> list[Batch]:
    size = peer.config.train.global_batch
    return [read(data.train, range(k * size, (k + 1) * size), peer) for k in range(steps)]


def time_steps(name: str, peer: Peer, data: Data, timer: Timer) -> Result:
    pool, config = cycle(batches(data, 16, peer)), peer.config
    per_step = {"steps_per_s": 1}
    if not isinstance(peer, PlainMlp):
        per_step["tokens_per_s"] = config.train.global_batch * config.data.seq_len
    timing = timer.measure(repeated(lambda: peer.step(next(pool))))
    return timing.result(config.recipe, name, **per_step)


def time_run(peer: Peer, data: Data, timer: Timer) -> Result:
    """On Myelin's batches, schedule and held-out text. The first step, which compiles, is free."""
    config, steps = peer.config, peer.config.train.steps
    upcoming = enumerate(batches(data, steps, peer), 1)

    def step() -> None:
        number, batch = next(upcoming)
        for group in peer.optimizer.param_groups:
            group["lr"] = config.optimizer.lr * lr_factor(config.schedule, number, steps)
        peer.step(batch)

    step()
    seconds, total, count = timer.elapsed(repeated(step), steps - 1), 0.0, 0
    assert data.held_out
    with torch.no_grad(), peer.autocast():
        for inputs, targets in read(data.held_out, range(data.held_out_size), peer):
            logits = peer.logits(inputs.to(peer.device)).flatten(0, 1).float()
            total += cross_entropy(
                logits, targets.flatten().to(peer.device), reduction="sum"
            ).item()
            count += int((targets >= 0).sum())
    return {"seconds": seconds, "eval_loss": total / count}


def measure(name: str, config: Config, backend: Backend, timer: Timer) -> Result:
    tokenizer = open_tokenizer(config.data)
    vocab_size = tokenizer.vocab_size if tokenizer else _BYTE_VOCABULARY
    ours = build_model(config.model, config.data.seq_len, backend.kernels, vocab_size)
    data = open_data(config, ours, tokenizer)
    if name.endswith(TUNED):
        tune_process()
    torch.manual_seed(config.seed)
    peer = PEERS[name.removesuffix(TUNED)](config, dict(ours.blueprint.fields), backend.name)
    parameters = sum(weight.numel() for weight in peer.model.parameters())
    assert parameters == ours.parameter_count(), f"{name} built another model than Myelin's"
    if config.data.synthetic:
        result = time_steps(name, peer, data, timer)
    else:
        result = time_run(peer, data, timer)
    packages = ["torch", "transformers", "liger-kernel", "torchtitan", "torchao"]
    return result | {
        "memory_gib": backend.peak_memory_bytes() / GIB,
        "versions": versions(packages),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peer", choices=[name + end for name in PEERS for end in ("", TUNED)])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--windows", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1)
    arguments = parser.parse_intermixed_args()
    config = compose(arguments.overrides, str(Path(__file__).parent))
    backend = choose_backend(config.device)
    timer = Timer(arguments.windows, arguments.seconds, backend.synchronize, World())
    with redirect_stdout(sys.stderr):
        result = measure(arguments.peer, config, backend, timer)
    print(json.dumps(result))


if __name__ == "__main__":
    with reporting_mistakes():
        main()
    exit_now(0)
