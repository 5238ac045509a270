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
import torch.distributed as dist
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.testing._internal.distributed.fake_pg import FakeStore

from ...common.errors import UserError
from ...parallel.mesh import Mesh
from ..config import Config
from ..inputs import open_data
from ..loader import Loader
from ..setup import Setup
from ..step import Share, TrainStep
from .calls import Issued, bytes_sent
from .graphs import Compiler, Graph
from .observer import Observer
from .rules import Breach
from .source import source_of
from .target import Target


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


def trace_ranks(config: Config, target: Target, setup: Setup, ranks: Sequence[int]) -> list[Trace]:
    """Each in a fork of this process, since tracing takes the model and the process group."""
    forks, running = multiprocessing.get_context("fork"), []
    for rank in ranks:
        results, sender = forks.Pipe(duplex=False)
        process = forks.Process(target=_serve, args=(sender, config, target, setup, rank))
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


def _serve(results: Connection, config: Config, target: Target, setup: Setup, rank: int) -> None:
    torch.set_num_threads(1)  # the parent's pool of threads did not come along
    logging.disable(logging.WARNING)
    gc.freeze()
    try:
        results.send(_trace(config, target, setup, rank))
    except UserError as error:
        results.send(error)
    except Exception:
        results.send(RuntimeError(f"The step failed while traced:\n{traceback.format_exc()}"))


def _trace(config: Config, target: Target, setup: Setup, rank: int) -> Trace:
    backend, layout = target.backend, setup.layout
    if layout.ranks > 1:
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=layout.ranks)
    mesh = Mesh(layout, torch.device("cpu"), backend.rank_order(layout))
    observer = Observer(_axes(mesh))
    if layout.pp > 1:
        skip_pipeline_vote()
    utilities: Any = sys.modules.get("transformers.utils.import_utils")
    if utilities and not config.data.isolate_documents:
        # Or it would skip its test for packed documents, and build a mask that a run does not.
        utilities.is_fake_tensor = lambda _: False
    compiler = Compiler(observer, like_inductor=backend.compile_backend == "inductor")
    backend.compile_backend = compiler  # pyright: ignore[reportAttributeAccessIssue]
    for module in setup.model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, observer.to_device(buffer))
            observer.add_buffer(getattr(module, name))

    try:
        traffic, growth = _run_steps(config, target, setup, mesh, observer)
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
    config: Config, target: Target, setup: Setup, mesh: Mesh, observer: Observer
) -> tuple[list[Traffic], int]:
    """Steps of a few micro-batches, scaled to the real number by what a few more add.

    Returns a step's traffic, and the memory that the untraced micro-batches would hold.
    """
    pp, accumulation = setup.layout.pp, setup.accumulation
    few = accumulation if accumulation <= 2 * pp else pp
    shares = [_share(config, setup, mesh, observer, count) for count in (few, 2 * few)]
    ledger = observer.ledger

    def measure(share: Share, lr: float) -> tuple[list[Issued], int]:
        first = len(observer.issued)
        step(share, lr)
        gc.collect()
        return observer.issued[first:], ledger.live

    def scaled(first: float, second: float) -> int:
        return round(first + (second - first) * (accumulation / few - 1))

    with observer.watching(target.is_trainium):
        unrecorded = replace(setup, execution=replace(setup.execution, replay=False))
        step = TrainStep(unrecorded, config.optimizer, target.backend, mesh)
        ledger.label((shard.local for shard in step.optimizer.state.values()), "optimizer")
        ledger.label((shard.local for shard in step.model.weights.values()), "weights")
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


def _share(config: Config, setup: Setup, mesh: Mesh, observer: Observer, count: int) -> Share:
    loader = Loader(mesh, setup.micro_batch, count, pins_memory=False)
    samples = open_data(config, setup.model, None).train
    (share,) = loader.shares(samples, [range(loader.capacity)])
    batches = [
        {name: observer.to_device(rows) for name, rows in batch.items()}
        for batch in share.micro_batches
    ]
    count_on_device = observer.to_device(share.target_count)
    return replace(share, micro_batches=batches, target_count=count_on_device)


def skip_pipeline_vote() -> None:
    """Stages first ask each other if all know their shapes. Ours do, and nobody would answer."""
    from torch.distributed.pipelining import _utils, schedules

    def agree(_schedule: object, stages: list[Any], *_: object) -> None:
        for stage in stages:
            stage._inference_mode = _utils.InferenceMode.STATIC

    schedules._PipelineSchedule._warmup_p2p = agree  # pyright: ignore[reportAttributeAccessIssue]


def _axes(mesh: Mesh) -> dict[str, str]:
    """The name of each of this rank's process groups, and the axis that it stands for."""
    axes = ["cp", "pp", "replicate", "fsdp", "tp"]
    axes += ["expert_fsdp", "ep"] if mesh.layout.ep > 1 else []
    return {mesh.world.name: "world"} | {mesh.group(axis).name: axis for axis in axes}
