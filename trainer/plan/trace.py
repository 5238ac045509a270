"""Runs the real training step as one rank of the target, on fake tensors and a fake group."""

import gc
import logging
import multiprocessing
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

from ...common.errors import UserError
from ...parallel.mesh import Mesh
from ..backends.target import Target
from ..backends.topology import axes
from ..fake_group import join_fake_group
from ..inputs import open_data
from ..setup import Setup
from ..step import Share, TrainStep
from .calls import Issued, bytes_sent
from .graphs import Compiler, Graph
from .observer import Observer
from .rules import Breach
from .source import source_of


@dataclass(frozen=True)
class Traffic:
    """What one rank sends in a step."""

    axis: str
    kind: str
    link: str
    calls: int
    bytes: int


@dataclass
class Trace:
    rank: int
    breaches: list[Breach] = field(default_factory=list)
    # The rest is empty if a breach stopped the step.
    memory: dict[str, int] = field(default_factory=dict)  # bytes at the peak, by kind
    traffic: list[Traffic] = field(default_factory=list)
    graphs: list[Graph] = field(default_factory=list)
    eager_signatures: int = 0
    issued: list[Issued] = field(default_factory=list)

    @property
    def peak(self) -> int:
        return sum(self.memory.values())


def trace_ranks(setup: Setup, target: Target, ranks: Sequence[int]) -> list[Trace]:
    """Each in a fork of this process, since tracing takes the model and the process group."""
    forks, running = multiprocessing.get_context("fork"), []
    for rank in ranks:
        results, sender = forks.Pipe(duplex=False)
        process = forks.Process(target=_serve, args=(sender, setup, target, rank))
        process.start()
        sender.close()
        running.append((process, results))
    try:
        traces = [results.recv() for _, results in running]
    finally:
        for process, _ in running:
            process.kill()
            process.join()
    for trace in traces:
        if isinstance(trace, Exception):
            raise trace
    return traces


def _serve(results: Connection, setup: Setup, target: Target, rank: int) -> None:
    torch.set_num_threads(1)  # the parent's pool of threads did not come along
    logging.disable(logging.WARNING)
    gc.freeze()
    try:
        results.send(_trace(setup, target, rank))
    except UserError as error:
        results.send(error)
    except Exception:
        results.send(RuntimeError(f"The step failed while traced:\n{traceback.format_exc()}"))


def _trace(setup: Setup, target: Target, rank: int) -> Trace:
    backend, layout = target.backend, setup.layout
    join_fake_group(layout, rank)
    mesh = setup.mesh(torch.device("cpu"))
    spanned = [axis for axis, (size, _) in axes(layout).items() if size > 1]
    groups = {mesh[axis].get_group().group_name: axis for axis in spanned}
    observer = Observer({mesh.world.name: "world"} | groups)
    utilities: Any = sys.modules.get("transformers.utils.import_utils")
    if utilities and not setup.footprint.config.data.isolate_documents:
        # Or it would skip its test for packed documents, and build a mask that a run does not.
        utilities.is_fake_tensor = lambda _: False
    compiler = Compiler(observer, setup.footprint.compiler_saves_less)
    backend.compile_backend = compiler  # pyright: ignore[reportAttributeAccessIssue]
    observer.move_buffers(setup.model)

    try:
        traffic, growth = _run_steps(setup, target, mesh, observer)
    except Exception as error:
        observer.report(*_breach_behind(error))
        return Trace(rank, list(observer.breaches))
    memory = observer.ledger.at_peak()
    memory["activations"] += growth
    breaches, signatures = list(observer.breaches), len(observer.signatures)
    return Trace(rank, breaches, memory, traffic, compiler.graphs, signatures, observer.issued)


def _breach_behind(error: BaseException) -> tuple[str, str, str]:
    """Raises an error that is no breach of a rule."""
    cause = error
    while cause:  # a pipeline wraps what its stages raise
        if isinstance(cause, DataDependentOutputException | DynamicOutputShapeException):
            return "sync", f"The result of {cause.func} depends on values.", source_of(cause)
        if isinstance(cause, TorchDynamoException | FailOnRecompileLimitHit):
            reason = str(cause).strip().splitlines()[0]
            return "whole-graph", f"Compilation fails: {reason}", source_of(cause)
        cause = cause.__cause__
    raise error


def _run_steps(
    setup: Setup, target: Target, mesh: Mesh, observer: Observer
) -> tuple[list[Traffic], int]:
    """Steps of a few micro-batches, scaled to the real number by what a few more add.

    Returns a step's traffic, and the memory that the untraced micro-batches would hold.
    """
    config, pp, accumulation = setup.footprint.config, setup.layout.pp, setup.accumulation
    few = accumulation if accumulation <= 2 * pp else pp
    shares = [_share(setup, observer, count) for count in (few, 2 * few)]
    ledger = observer.ledger

    def measure(share: Share, lr: float) -> tuple[list[Issued], int]:
        first = len(observer.issued)
        step(share, lr)
        gc.collect()
        return observer.issued[first:], ledger.live

    def scaled(first: float, second: float) -> int:
        return round(first + (second - first) * (accumulation / few - 1))

    with observer.watching(target.is_strict):
        unrecorded = replace(setup, execution=replace(setup.execution, replay=False))
        step = TrainStep(unrecorded, config.optimizer, target.backend, mesh)
        ledger.label((shard.local for shard in step.optimizer.state.values()), "optimizer")
        ledger.label((shard.local for shard in step.model.weights.values()), "weights")
        ledger.label_the_rest("gradients")  # a lone rank may keep them for good
        step(shares[0], 1e-4)
        if config.eval.every and not config.data.synthetic:
            step.evaluate(shares[0])
        observer.is_warm = True
        issued, resting = more, more_resting = measure(shares[0], 2e-4)
        if few < accumulation:
            observer.is_warm, signatures = False, observer.signatures.copy()
            more, more_resting = measure(shares[1], 3e-4)
            observer.signatures = signatures

    traffic = []
    for axis, kind in sorted({(call.axis, call.kind) for call in issued if call.kind != "receive"}):
        alike = [[c for c in calls if (c.axis, c.kind) == (axis, kind)] for calls in (issued, more)]
        ranks = alike[0][0].ranks
        size = scaled(*(sum(call.size for call in calls) for calls in alike))
        sent = round(bytes_sent(kind, size, len(ranks)))
        traffic.append(Traffic(axis, kind, target.link(ranks), scaled(*map(len, alike)), sent))
    return traffic, max(0, scaled(resting, more_resting) - more_resting)


def _share(setup: Setup, observer: Observer, count: int) -> Share:
    """One sample gives the shapes."""
    sample = open_data(setup.footprint.config, setup.model, None).train.read([0]).arrays
    rows = {name: torch.from_numpy(row).to("meta") for name, row in sample.items()}
    rows = {name: row.new_empty(setup.micro_batch, *row.shape[1:]) for name, row in rows.items()}
    batches = [{name: observer.to_device(rows[name]) for name in rows} for _ in range(count)]
    return Share(batches, observer.to_device(torch.zeros(())))
