"""Sees every operator of a traced step. Fake tensors are the device's, real ones the host's."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, UntypedStorage, nn
from torch._ops import HigherOrderOperator
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.fx import Node
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ..backends.neuron_attention import flash_obstacle
from ..optim import base as optimizer_base
from .calls import Call, Issued, tensors_in
from .ledger import Ledger
from .rules import Breach, check_attention, check_call
from .source import current_source, source_in

aten = torch.ops.aten
_GATHERS = {"index", "index_select", "embedding", "gather"}
_ADAM_CONSTANTS = ("beta1", "beta2", "eps", "weight_decay")


class Observer(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, axes: Mapping[str, str]) -> None:
        """`axes` gives the axis of each of this rank's process groups, by the group's name."""
        super().__init__()
        self.axes, self.ledger = axes, Ledger()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.breaches: dict[Breach, None] = {}
        self.issued: list[Issued] = []
        self.signatures: set[Any] = set()  # of eager operators, each of which Trainium compiles
        self.is_warm = False  # from here on, nothing should be new
        self.node: Node | None = None  # while a compiled graph runs
        self._latest = ""  # operator
        self._tables: set[int] = set()
        self._adam_constants: set[Any] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def report(self, rule: str, message: str, source: str | None = None) -> None:
        self.breaches[Breach(rule, message, source or self._source())] = None

    def to_device(self, like: Tensor, label: str | None = None) -> Tensor:
        tensor = FakeTensor(self.fake, torch.empty_like(like, device="meta"), torch.device("cpu"))
        self.ledger.find(tensor).label = label
        return tensor

    def move_buffers(self, model: nn.Module) -> None:
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, moved := self.to_device(buffer, "weights"))
                if buffer.is_floating_point() and buffer.dim() > 1:
                    self._tables.add(moved.untyped_storage()._cdata)

    @contextmanager
    def watching(self, attends_like_trainium: bool) -> Iterator[None]:
        """Also catches what is not an operator, or is none on the CPU."""
        resize, dispatch, thread = UntypedStorage.resize_, self.fake.dispatch, threading.get_ident()

        def dispatched(*args: Any) -> Any:  # unlike a mode, this is reached from any thread
            if threading.get_ident() != thread:
                self.report("threads", "Another thread uses a device tensor.", current_source())
            return dispatch(*args)

        def resized(storage: UntypedStorage, size: int) -> Any:
            self.ledger.resize(storage, size)
            return resize(storage, size)

        def copied_to_host(tensor: Tensor, *_: Any, **__: Any) -> Tensor:
            self.report("sync", "The host waits for a copy of a tensor.")
            with _disable_current_modes():
                return torch.zeros(tensor.shape, dtype=tensor.dtype)

        with (
            patch.object(self.fake, "dispatch", dispatched),
            patch.object(UntypedStorage, "resize_", resized),
            patch.object(FakeTensor, "cpu", copied_to_host, create=True),
            torch.library._scoped_library("aten", "IMPL") as library,
            self,
        ):
            if attends_like_trainium:
                library.impl("scaled_dot_product_attention", self._attend, "AutogradCPU")
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # it comes back as operators on local tensors
        if isinstance(func, HigherOrderOperator):  # such as replaying the RNG for recomputation
            with self.fake:
                result = func(*args, **kwargs)
            for tensor in tensors_in(result):
                self.ledger.add(tensor)
            return result
        if func.namespace in ("prim", "profiler") or _is_inferring_shapes():
            return func(*args, **kwargs)
        call = Call(func, args, kwargs, self.node is not None)
        if FakeTensor not in types and not _makes_device_tensor(call):
            return func(*args, **kwargs)
        if call.name == "wait_tensor":
            return args[0]  # as the real one does
        if func is aten._local_scalar_dense.default and args[0].constant is None:
            # The one read that is allowed: whether to skip a step whose gradients are not finite.
            if self._source().rpartition(":")[0] != optimizer_base.__file__:
                self.report("sync", "The host waits for a tensor's value.")
            # To go on, it needs an answer. As a rule, all is well and nothing is amiss.
            return 0.0 if args[0].is_floating_point() else int(self._latest == "all")
        result = self._run(call, is_factory=FakeTensor not in types)
        if not func.is_view:
            self._note(call, tensors_in(result))
        return result

    def _run(self, call: Call, is_factory: bool) -> Any:
        with self.fake if is_factory else nullcontext():
            result = call.operator(*call.args, **call.kwargs)
        if is_factory or call.name == "detach":
            # These weak references would stop parameters from being swapped in place.
            converter = self.fake.fake_tensor_converter.meta_converter
            converter.tensor_memo.clear()
            converter.describer.lookup_tensor.clear()
        return result

    def _note(self, call: Call, outputs: list[Tensor]) -> None:
        self._latest = call.name
        is_fused = self.node and self.node.meta.get("is_fused")
        for tensor in outputs:
            if not tensor.is_meta:
                self.ledger.add(tensor, call.inputs if is_fused else None)
        for finding in check_call(call, outputs):
            self.report(*finding)
        if call.name in _GATHERS and call.args[0].untyped_storage()._cdata in self._tables:
            self.report("rope", f"{call.name} gathers rows of a table. Slice it instead.")
        if call.collective:
            self._note_collective(call.collective, call, outputs)
        elif not call.is_compiled:
            signature = call.operator, *((tensor.shape, tensor.dtype) for tensor in call.inputs)
            self._expect_known(self.signatures, signature, "static", "meets a new shape", call)
        if call.name.startswith("_fused_adam"):
            constants = tuple(call.named[name] for name in _ADAM_CONSTANTS)
            change = "is compiled again for new betas, eps or weight decay"
            self._expect_known(self._adam_constants, constants, "optimizer", change, call)

    def _expect_known(self, known: set[Any], key: Any, rule: str, change: str, call: Call) -> None:
        if self.is_warm and key not in known:
            self.report(rule, f"{call.name} {change} after warm-up.")
        known.add(key)

    def _note_collective(self, kind: str, call: Call, outputs: list[Tensor]) -> None:
        ranks = torch.distributed.get_process_group_ranks(call.group)
        axis = self.axes.get(call.group.group_name, "other")
        if axis == "other":
            self.report("mesh", f"{kind} runs on {len(ranks)} ranks that are no axis of the mesh.")
        if kind == "all-gather" and axis.endswith("fsdp"):
            self.ledger.label(outputs, "gathered weights")
        size = sum(tensor.numel() * tensor.itemsize for tensor in call.sent)
        self.issued.append(Issued(axis, kind, size, ranks, self._source()))

    def _attend(self, *args: Any, **kwargs: Any) -> Tensor:
        """Takes the flash kernel only where Trainium would. The CPU's accepts far more."""
        operator = aten.scaled_dot_product_attention.default
        named = Call(operator, args, kwargs, False).named
        obstacle = flash_obstacle(*(named[name].shape for name in ("query", "key", "value")))
        if named.get("attn_mask") is not None or named.get("dropout_p"):
            obstacle = "it has dropout" if named.get("attn_mask") is None else "it has a mask"
        for rule, message in check_attention(obstacle, named["key"].shape[-2]):
            # A compiler calls again, from places that say less than the first.
            if not any(breach.message == message for breach in self.breaches):
                self.report(rule, message)
        with sdpa_kernel(SDPBackend.MATH if obstacle else SDPBackend.FLASH_ATTENTION):
            return operator.decompose(*args, **kwargs)

    def _source(self) -> str:
        return (self.node and source_in(self.node.stack_trace or "")) or current_source()


def _is_inferring_shapes() -> bool:
    """DTensor tries each new operator on fake tensors of its own."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _makes_device_tensor(call: Call) -> bool:
    if call.name == "lift_fresh":  # torch.tensor(...)
        return True
    device = call.kwargs.get("device")
    return device is not None and device.type != "meta" and all(t.is_meta for t in call.inputs)
