"""Turns each `auto` into a decision, and refuses a run that cannot work, before any work."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import torch

from ..common.errors import UserError
from ..common.units import GIB
from ..data.tokenizer import Tokenizer
from ..models.base import Model
from ..models.build import build_model
from ..parallel.layout import Layout, check_layout, resolve_layout
from ..parallel.mesh import Mesh
from ..parallel.sharded import Execution
from .backends.base import Backend
from .config import Config, TrainConfig
from .execution import requested_execution
from .memory import Footprint, Memory
from .world import World

_BYTE_VOCABULARY = 258


@dataclass(frozen=True)
class Setup:
    model: Model  # on the meta device
    footprint: Footprint
    layout: Layout
    execution: Execution
    precision: str
    tokens_per_sample: int
    micro_batch: int
    accumulation: int  # micro-batches in a step
    memory: Memory

    @property
    def slots(self) -> int:
        """The sequences of a step, with its padding."""
        return self.micro_batch * self.accumulation * self.layout.data_ranks

    def mesh(self, device: torch.device) -> Mesh:
        """Inductor's cache is keyed by groups' names. AWS's compiler looks up torch's own."""
        backend = self.footprint.backend
        order = backend.rank_order(self.layout)
        return Mesh(self.layout, device, order, backend.compile_backend == "inductor")

    def is_comfortable_on(self, world: World) -> bool:
        backend = self.footprint.backend
        return self.memory.total <= backend.memory_bytes(world) * backend.comfortable_share

    def misfit(self, world: World, masked: bool = False) -> str | None:
        """Why it does not fit, by the quick estimate. `masked` is without an attention kernel."""
        memory, capacity = self.memory, self.footprint.backend.memory_bytes(world)
        if (needed := memory.total + masked * memory.scores) <= capacity:
            return None
        remedies = {
            "a smaller train.micro_batch": self.micro_batch > 1,
            "train.recompute=full": self.execution.recompute != "full",
            "data.isolate_documents=false": masked,
        }
        return (
            f"The model ({self.model.parameter_count() / 1e9:.2f}B parameters) does not fit: with "
            f"{self.layout}, train.micro_batch={self.micro_batch} and "
            f"train.recompute={self.execution.recompute}, a rank needs about {needed / GIB:,.1f} "
            f"GiB ({memory.state / GIB:.1f} for weights and optimizer) and has "
            f"{capacity / GIB:.1f}. Use {''.join(f'{r}, ' for r in remedies if remedies[r])}"
            "more devices, a shorter data.seq_len or a smaller recipe."
        )


def decide(config: Config, backend: Backend, world: World, tokenizer: Tokenizer | None) -> Setup:
    setup = choose(config, backend, world, open_model(config, backend, tokenizer))
    if misfit := setup.misfit(world):
        raise UserError(misfit)
    return setup


def open_model(config: Config, backend: Backend, tokenizer: Tokenizer | None) -> Model:
    vocab_size = tokenizer.vocab_size if tokenizer else _BYTE_VOCABULARY
    model = build_model(config.model, config.data.seq_len, backend.kernels, vocab_size)
    if tokenizer and not model.vocab_size:
        raise UserError("This model does not read text. Use data=synthetic.")
    if tokenizer and model.vocab_size and tokenizer.vocab_size > model.vocab_size:
        raise UserError(
            f"data.tokenizer={tokenizer.name} has {tokenizer.vocab_size:,} tokens, but the model's "
            f"vocab_size is {model.vocab_size:,}. Use the model's tokenizer, or raise "
            "model.config.vocab_size."
        )
    return model


def choose(config: Config, backend: Backend, world: World, model: Model) -> Setup:
    """The first setup that leaves room to spare or, failing that, the smallest."""
    favourite = backend.default_tp(model.parameter_count())
    larger = [tp for tp in (4, 8) if favourite < tp <= world.local_size]  # to save memory
    footprint, stated = Footprint(model, config, backend), config.parallel.tp
    setups, refusals = list[Setup](), {}
    for tp in [stated] if stated else dict.fromkeys([favourite, 1, *larger]):
        try:
            layout = resolve_layout(config.parallel, world.size, tp)
            check_layout(layout, model, config.data.seq_len)
            backend.check_layout(layout)
            setups += setups_on(layout, footprint)
        except UserError as refusal:
            refusals[tp] = refusal
    if not setups:  # a degree that the user never chose is not to blame
        raise refusals[stated or 1]
    if roomy := [setup for setup in setups if setup.is_comfortable_on(world)]:
        # More TP also comes first where half of the ranks, or more, would have no sequence.
        batch = config.train.global_batch
        return min(roomy, key=lambda setup: max(1, setup.layout.data_ranks // batch))
    return min(setups, key=lambda setup: setup.memory.total)


def setups_on(layout: Layout, footprint: Footprint) -> Iterator[Setup]:
    """Each recomputation, micro-batch and resharding that the settings allow, fastest first."""
    model, config, backend = footprint.model, footprint.config, footprint.backend
    train, parallel = config.train, config.parallel
    precision = backend.default_precision if config.precision == "auto" else config.precision
    requested = requested_execution(config, backend, model, layout, precision)
    tokens = config.data.seq_len if model.vocab_size else 1
    share = math.ceil(train.global_batch / layout.data_ranks)
    if train.micro_batch:
        sizes = [min(train.micro_batch, share)]
    else:
        largest = min(backend.micro_batch_tokens * layout.cp // tokens, share // layout.pp)
        sizes = [size for size in range(max(1, largest), 0, -1) if share % size == 0]

    reshards = [False, True] if parallel.reshard is None else [parallel.reshard]
    for (mode, blocks), size, reshard in product(_recomputations(train), sizes, reshards):
        count = layout.micro_batches(math.ceil(share / size))
        execution = replace(requested, recompute=mode, recompute_share=blocks, reshard=reshard)
        memory = footprint.estimate(layout, execution, size * tokens, count)
        yield Setup(model, footprint, layout, execution, precision, tokens, size, count, memory)


def _recomputations(train: TrainConfig) -> list[tuple[str, float]]:
    """Each mode, with the share of the blocks that take it."""
    stated = train.recompute_share
    if train.recompute != "auto":
        return [(train.recompute, 1.0 if stated is None else stated)]
    shares = (0.25, 0.5, 0.75, 1.0) if stated is None else (stated,)
    return [("none", 1.0), *product(("selective", "full"), shares)]
