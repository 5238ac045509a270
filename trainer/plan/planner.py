"""Makes the decisions that a run would make on the target, traces its step, and judges it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from ...common.errors import UserError
from ...common.units import GIB
from ...models.base import Model
from ..backends.target import Target, find_target
from ..config import Config
from ..inputs import open_tokenizer
from ..setup import Setup, choose, open_model
from .calls import Issued
from .rules import ON_ANY_DEVICE, Breach
from .source import current_source
from .speed import EFFICIENCY, Speed, estimate_speed
from .trace import Trace, trace_ranks

_USABLE = 0.9  # of a rank's memory: the runtime, compiled code and fragments need the rest
# Times a rank's memory, by the quick estimate. A trace's time grows with the micro-batch.
_WORTH_TRACING = 4


@dataclass
class Plan:
    config: Config
    target: Target
    model: Model
    refusals: list[str] = field(default_factory=list)  # it is not legal, or does not fit
    breaches: list[Breach] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    setup: Setup | None = None  # None if the layout is not legal
    trace: Trace | None = None  # of the rank that needs the most memory, if a step could finish
    masked_peak: int | None = None  # if Trainium's kernel for bounded attention is rejected
    speed: Speed | None = None

    @property
    def problems(self) -> list[str]:
        return [*self.refusals, *map(str, self.breaches)]


def make_plan(config: Config, efficiency: float = EFFICIENCY, price: float | None = None) -> Plan:
    target, watch = find_target(config), _StartUpWatch()
    with watch, patch.object(torch, "manual_seed", lambda _: watch.report("seeds the device")):
        plan = Plan(config, target, open_offline(config, target))
    try:
        plan.setup = setup = choose(config, target.backend, target.world, plan.model)
    except UserError as error:
        plan.refusals.append(str(error))
        return plan

    plan.speed = estimate_speed(setup, target, efficiency, price)
    if setup.memory.total < _WORTH_TRACING * target.memory_bytes:
        _add_trace(plan, setup, watch.breaches)
    if plan.trace and plan.trace.peak > target.memory_bytes * _USABLE:
        plan.refusals.append(
            f"It does not fit: rank {plan.trace.rank} peaks at {plan.trace.peak / GIB:.1f} GiB, "
            f"over {_USABLE:.0%} of its {target.memory_bytes / GIB:.1f}. Use more nodes, "
            "train.recompute=full or a smaller train.micro_batch, or see what --search finds."
        )
    elif misfit := setup.misfit(target.world):  # the run itself would refuse
        plan.refusals.append(misfit)
    plan.warnings += _warnings(plan, setup)
    return plan


def open_offline(config: Config, target: Target) -> Model:
    """Reads the tokenizer only if nothing else gives the size of the vocabulary."""
    fields = config.model.config or config.model.pretrained
    is_needed = not fields or (isinstance(fields, dict) and "vocab_size" not in fields)
    return open_model(config, target.backend, open_tokenizer(config.data) if is_needed else None)


def _add_trace(plan: Plan, setup: Setup, breaches: list[Breach]) -> None:
    layout, is_strict = setup.layout, plan.target.is_strict
    heaviest = setup.memory.pipeline_rank * layout.ranks // layout.pp
    traces = trace_ranks(setup, plan.target, sorted({0, heaviest, layout.ranks - 1}))
    breaches += [breach for trace in traces for breach in trace.breaches]
    if all(trace.memory for trace in traces):
        plan.trace = max(traces, key=lambda trace: trace.peak)
        breaches += _disagreements(traces[0], traces[-1], layout.pp)
        if is_strict and setup.footprint.is_bounded and setup.memory.scores:
            plan.masked_peak = plan.trace.peak + round(setup.memory.scores)
    plan.breaches = [b for b in dict.fromkeys(breaches) if is_strict or b.rule in ON_ANY_DEVICE]
    if not plan.trace and not plan.breaches:  # this device can run what cannot be traced
        plan.warnings.append(
            f"The step cannot be traced: {breaches[-1]} A rough estimate of its memory is "
            f"{setup.memory.total / GIB:.1f} GiB."
        )


def _warnings(plan: Plan, setup: Setup) -> Iterator[str]:
    if warning := plan.target.backend.layout_warning(setup.layout):
        yield warning
    if setup.slots > (batch := plan.config.train.global_batch):
        yield (
            f"The batch of {batch:,} sequences is padded to {setup.slots:,}, so "
            f"{1 - batch / setup.slots:.0%} of the work is wasted. See what --search finds."
        )
    if plan.masked_peak and plan.masked_peak > plan.target.memory_bytes * _USABLE:
        yield (
            "If the NKI attention kernel fails its check at start-up, masked attention will not "
            "fit, and the run will stop."
        )


def _disagreements(first: Trace, last: Trace, pp: int) -> Iterator[Breach]:
    """Stages of a pipeline do different work, and meet only in the groups that span them."""

    def comparable(call: Issued) -> Issued | None:
        if first.rank in call.ranks and last.rank in call.ranks:
            return None if call.kind in ("send", "receive") else call
        # In groups of their own, uneven shards differ in size, and an empty one is never summed.
        return None if pp > 1 or call.kind == "all-reduce" else replace(call, size=0)

    orders = (filter(None, map(comparable, trace.issued)) for trace in (first, last))
    for own, other in zip_longest(*orders):
        if own != other:
            message = (
                f"Where rank {first.rank} issues {own or 'nothing'}, rank {last.rank} issues "
                f"{other or 'nothing'}."
            )
            yield Breach("order", message, (own or other).source)
            return


class _StartUpWatch(TorchFunctionMode):
    """A run builds its model before the ranks meet, when the device must not start."""

    def __init__(self) -> None:
        self.breaches: list[Breach] = []

    def report(self, action: str) -> None:
        self.breaches.append(Breach("start-up", f"Building the model {action}.", current_source()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if str(kwargs.get("device") or "cpu").partition(":")[0] not in ("cpu", "meta"):
            self.report("makes a tensor on the device")
            kwargs = kwargs | {"device": "cpu"}
        return func(*args, **kwargs)
