"""A compiler that compiles nothing: it notes each graph, and runs it under the observer."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Interpreter, Node

from .observer import Observer

# Besides the operators that torch tags as pointwise.
_ELEMENTWISE = {"_to_copy", "_softmax", "_log_softmax", "silu_backward", "cat", "slice_backward"}
_REDUCING = {"sum", "mean", "amax", "gather", "logsumexp"}


@dataclass(frozen=True)
class Graph:
    name: str
    direction: str  # forward, backward, or inference where no gradient is recorded
    operators: int
    collectives: int


class Compiler:
    def __init__(self, observer: Observer, saves_less: bool) -> None:
        self.observer, self.graphs = observer, []
        self.partition = min_cut_rematerialization_partition if saves_less else default_partition

    def __call__(self, module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        code = TracingContext.get().traced_code[0]
        name = code.co_qualname.removesuffix(".forward")
        source = f"{code.co_filename}:{code.co_firstlineno}"
        if self.observer.is_warm:
            self.observer.report("static", f"{name} is compiled again after warm-up.", source)
        for tensor in inputs:
            if isinstance(tensor, Tensor) and tensor.dim():
                shape = list(tensor.shape)
                if not isinstance(tensor, FakeTensor) and type(tensor) is Tensor:
                    problem = f"{name} takes a host tensor, {shape}. Make it a buffer."
                    self.observer.report("graph-inputs", problem, source)
                elif not tensor.is_contiguous():
                    problem = f"{name} takes a tensor, {shape}, that must be copied on each call."
                    self.observer.report("graph-inputs", problem, source)

        def compiler(direction: str) -> Callable[..., Any]:
            return lambda graph, _inputs: self._accept(name, direction, graph)

        return aot_autograd(
            fw_compiler=compiler("forward"),
            bw_compiler=compiler("backward"),
            inference_compiler=compiler("inference"),
            partition_fn=self.partition,
            keep_inference_input_mutations=True,
        )(module, inputs)

    def _accept(self, name: str, direction: str, module: GraphModule) -> Callable[..., Any]:
        calls = [node for node in module.graph.nodes if _operator_name(node)]
        waits = sum(_operator_name(node) == "wait_tensor" for node in calls)
        self.graphs.append(Graph(name, direction, len(calls), waits))
        for node in calls:
            node.meta["is_fused"] = _is_elementwise(node) and all(map(_takes_fused, node.users))
        runner = _Runner(module, self.observer)

        def run(inputs: list[Any]) -> Any:
            return runner.rehearse(inputs) if runner.rise is None else runner.repeat(inputs)

        run._boxed_call = True  # pyright: ignore[reportFunctionMemberAccess]
        return run


@dataclass(frozen=True)
class _Output:
    storage: int  # an index into the inputs, followed by the storages that the graph makes
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Runner(Interpreter):
    """Runs a graph once, a node at a time. Later calls, one for each block, repeat its effects."""

    def __init__(self, module: GraphModule, observer: Observer) -> None:
        super().__init__(module)
        self.observer, self.extra_traceback = observer, False
        self.rise: int | None = None  # of live memory, from its start to its peak
        self.outputs: list[Any] = []
        self.made: list[tuple[Tensor, str | None]] = []  # each new storage, and its label

    def run_node(self, n: Node) -> Any:
        self.observer.node = n
        try:
            return super().run_node(n)
        finally:
            self.observer.node = None

    def rehearse(self, inputs: list[Any]) -> Any:
        ledger, issued = self.observer.ledger, self.observer.issued
        storages = [ledger.find(x) if isinstance(x, FakeTensor) else None for x in inputs]
        live, first = ledger.live, len(issued)
        ledger.high = live
        results = self.boxed_run(inputs)
        self.env = {}  # or the results would live as long as this runner
        self.rise, self.issued = ledger.high - live, issued[first:]
        for result in results:
            if isinstance(result, FakeTensor):
                if (found := ledger.find(result)) not in storages:
                    storages.append(found)
                    whole = torch.empty(
                        found.size // result.itemsize, dtype=result.dtype, device="meta"
                    )
                    self.made.append((whole, found.label))
                view = result.shape, result.stride(), int(result.storage_offset())
                result = _Output(storages.index(found), *view)
            self.outputs.append(result)
        return results

    def repeat(self, inputs: list[Any]) -> list[Any]:
        observer = self.observer
        observer.issued += self.issued
        observer.ledger.spike(self.rise or 0)
        shared = {output.storage for output in self.outputs if isinstance(output, _Output)}
        storages: list[Any] = [x if i in shared else None for i, x in enumerate(inputs)]
        inputs.clear()
        storages += [observer.to_device(*made) for made in self.made]
        return [
            storages[x.storage].as_strided(x.shape, x.stride, x.offset).detach()
            if isinstance(x, _Output)
            else x
            for x in self.outputs
        ]


def _operator_name(node: Node) -> str:
    return getattr(node.target, "_opname", "")


def _is_elementwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return torch.Tag.pointwise in tags or _operator_name(node) in _ELEMENTWISE


def _takes_fused(node: Node) -> bool:
    """Whether `node` can compute an input on the fly, which a matmul or a collective cannot."""
    if getattr(node.target, "is_view", False) or node.target is getitem:
        return all(map(_takes_fused, node.users))
    return _is_elementwise(node) or _operator_name(node) in _REDUCING
