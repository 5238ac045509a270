"""Turns each `auto` into a decision, and refuses a run that cannot work, before any work."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..common.errors import UserError
from ..data.tokenizer import Tokenizer
from ..models.base import Model
from ..models.build import build_model
from ..parallel.layout import Layout, check_layout, resolve_layout
from ..parallel.sharded import Execution
from .backends.base import GIB, Backend
from .config import Config
from .memory import Memory, estimate_memory
from .optim.choice import OPTIMIZERS
from .world import World

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_HEADROOM = 0.85  # of memory, for what the estimate cannot see: fragments, buffers, the runtime
_BYTE_VOCABULARY = 258


@dataclass(frozen=True)
class Setup:
    model: Model  # on the meta device
    layout: Layout
    execution: Execution
    precision: str
    tokens_per_sample: int
    micro_batch: int
    accumulation: int  # micro-batches in a step
    memory: Memory


def decide(config: Config, backend: Backend, world: World, tokenizer: Tokenizer | None) -> Setup:
    vocab_size = tokenizer.vocab_size if tokenizer else _BYTE_VOCABULARY
    model = build_model(config.model, config.data.seq_len, backend.kernels, vocab_size)
    _check_vocabulary(model, tokenizer)
    layout = _layout(config, backend, world, model)
    precision = backend.default_precision if config.precision == "auto" else config.precision
    compiles = backend.compiles_by_default if config.compile == "auto" else config.compile
    tokens_per_sample = config.data.seq_len if model.vocab_size else 1
    share = math.ceil(config.train.global_batch / layout.data_ranks)
    largest = max(1, backend.micro_batch_tokens * layout.cp // tokens_per_sample)

    setups = []
    for recompute, micro_batch, reshard in _candidates(config, layout, share, largest):
        execution = Execution(
            _DTYPES[precision],
            recompute,
            reshard,
            config.parallel.traced,
            backend.compile if compiles else None,
        )
        memory = estimate_memory(
            model,
            layout,
            execution,
            micro_batch * tokens_per_sample,
            OPTIMIZERS[config.optimizer.name].moments,
            backend.kernels.logits_per_chunk,
        )
        accumulation = math.ceil(share / micro_batch)
        setups.append(
            Setup(
                model,
                layout,
                execution,
                precision,
                tokens_per_sample,
                micro_batch,
                accumulation,
                memory,
            )
        )
    return _first_that_fits(setups, backend.memory_bytes(world))


def _check_vocabulary(model: Model, tokenizer: Tokenizer | None) -> None:
    if tokenizer and not model.vocab_size:
        raise UserError("This model does not read text. Use data=synthetic.")
    if tokenizer and model.vocab_size and tokenizer.vocab_size > model.vocab_size:
        raise UserError(
            f"data.tokenizer={tokenizer.name} has {tokenizer.vocab_size:,} tokens, but the model's "
            f"vocab_size is {model.vocab_size:,}. Use the model's tokenizer, or raise "
            "model.config.vocab_size."
        )


def _layout(config: Config, backend: Backend, world: World, model: Model) -> Layout:
    def with_default_tp(tp: int) -> Layout:
        layout = resolve_layout(config.parallel, world.size, tp)
        check_layout(layout, model, config.data.seq_len)
        backend.check_layout(layout)
        return layout

    try:
        return with_default_tp(backend.default_tp(model.parameter_count()))
    except UserError:  # the backend's preference must never be the cause of a refusal
        return with_default_tp(1)


def _candidates(
    config: Config, layout: Layout, share: int, largest: int
) -> Iterator[tuple[str, int, bool]]:
    """Recomputation, micro-batch and resharding that the settings allow, fastest first."""
    train = config.train
    recomputes = ["none", "selective", "full"] if train.recompute == "auto" else [train.recompute]
    if train.micro_batch:
        sizes = [min(train.micro_batch, share)]
    else:
        largest = max(1, min(largest, share // layout.pp))
        sizes = [size for size in range(largest, 0, -1) if share % size == 0]
    reshards = [False, True] if config.parallel.reshard is None else [config.parallel.reshard]
    for recompute in recomputes:
        for size in sizes:
            for reshard in reshards:
                yield recompute, size, reshard


def _first_that_fits(setups: list[Setup], capacity: int) -> Setup:
    smallest = min(setups, key=lambda setup: setup.memory.total)
    if smallest.memory.total > capacity:
        memory, model = smallest.memory, smallest.model
        raise UserError(
            f"The model ({model.parameter_count() / 1e9:.2f}B parameters) does not fit: with "
            f"{smallest.layout}, train.micro_batch={smallest.micro_batch} and train.recompute="
            f"{smallest.execution.recompute}, a rank needs about {memory.total / GIB:.1f} GiB "
            f"({memory.state / GIB:.1f} for weights and optimizer) and has {capacity / GIB:.1f}. "
            "Use more devices, a shorter data.seq_len or a smaller recipe."
        )
    return next((s for s in setups if s.memory.total <= capacity * _HEADROOM), smallest)
