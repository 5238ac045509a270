"""The rules that a step must obey to run, and to stay fast, on Trainium.

They are drawn from the source and guides of TorchNeuron 2.33, and not yet confirmed on hardware.
"""

import traceback
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backends.neuron_attention import FLASH_TILE
from ..backends.topology import has_all_to_all
from .calls import Call

RULES = {
    "start-up": "Nothing touches the device before the ranks have met.",
    "static": "After the first step there is no new shape and nothing to compile.",
    "whole-graph": "Each compiled part is one graph.",
    "graph-inputs": "A graph's inputs are contiguous and on the device.",
    "dtypes": "No float64 or complex tensors, and token ids are int32.",
    "fallback": "No operator falls back to the CPU.",
    "sync": "The host never waits for a value, and no shape depends on one.",
    "attention": "Attention qualifies for the flash kernel.",
    "rope": "Position tables are sliced, never gathered.",
    "order": "All ranks issue the same collectives in the same order.",
    "collectives": "Collectives carry something, in 32 bits, and reduce by sum, mean, min or max.",
    "barrier": "Barriers span all ranks.",
    "mesh": "Every group is an axis of the mesh.",
    "peers": "Sends and receives are contiguous, batched and addressed; all-to-alls well sized.",
    "optimizer": "AdamW's constants stay constant, and nothing relies on loss scaling.",
    "generator": "No operator takes a generator.",
    "threads": "Worker threads touch only host tensors.",
}
ON_ANY_DEVICE = {"whole-graph", "order"}  # the run would fail or hang

_FALLBACKS = {
    *("polar", "complex", "var", "var_mean", "sort", "argsort", "bincount", "bucketize"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "count_nonzero", "cumprod"),
    *("median", "aminmax", "nan_to_num", "nansum", "fmod", "scatter_reduce", "multinomial"),
    *("bernoulli", "randperm"),
}
_LONGEST_COMPILED_SORT = 16384
# The compiler's source asks for multiples of 512, and its guide for multiples of 2048.
_PROMISED = 2048


@dataclass(frozen=True)
class Breach:
    rule: str
    message: str
    source: str = ""  # file:line

    def __str__(self) -> str:
        return f"[{self.rule}] {self.message}" + (f" ({self.source})" if self.source else "")


Findings = Iterator[tuple[str, str]]  # rule and message


def check_call(call: Call, outputs: list[Tensor]) -> Findings:
    name = call.name.removesuffix("_")
    for tensor in outputs:
        if tensor.dtype == torch.float64 or tensor.is_complex():
            yield "dtypes", f"{tensor.dtype} is not supported."
    if name == "embedding" and not call.is_compiled and call.args[1].dtype == torch.int64:
        yield "dtypes", "int64 ids take a round trip through the host. Use int32."
    if _falls_back(name, call, outputs):
        effect = "cannot be relied on to compile" if call.is_compiled else "runs on the CPU"
        yield "fallback", f"{name} {effect}."
    if call.kwargs.get("generator") is not None:
        yield "generator", f"{name} is given a generator, which the device refuses."
    is_gated = any(call.kwargs.get(gate) is not None for gate in ("grad_scale", "found_inf"))
    if is_gated or name.startswith("_amp_"):
        yield "optimizer", f"{name} relies on grad_scale or found_inf, which are ignored."
    if call.collective:
        yield from _check_collective(call)


def _falls_back(name: str, call: Call, outputs: list[Tensor]) -> bool:
    if call.is_compiled:
        if name == "sort":
            return call.args[0].shape[call.named.get("dim", -1)] > _LONGEST_COMPILED_SORT
        if name == "topk":
            return call.args[1] >= _LONGEST_COMPILED_SORT
        return name in _FALLBACKS or "grouped_mm" in name
    if name == "randint":
        return outputs[0].dtype == torch.int64
    if name in ("lerp", "_log_softmax"):
        return not all(tensor.is_contiguous() for tensor in call.inputs)
    return name in _FALLBACKS and not call.kwargs.get("stable")


def _check_collective(call: Call) -> Findings:
    kind, size = call.collective, call.group.size()
    if kind == "barrier":
        if size != torch.distributed.get_world_size() or "monitored" in call.name:
            yield "barrier", "Only a plain barrier over all ranks works."
        return
    for tensor in call.sent:
        if not tensor.numel():
            yield "collectives", f"{kind} is given an empty tensor."
        if tensor.dtype in (torch.int64, torch.float64):
            yield "collectives", f"{kind} silently narrows {tensor.dtype} to 32 bits."
    if call.reduction not in ("SUM", "AVG", "MIN", "MAX"):
        yield "collectives", f"{kind} cannot reduce by {call.reduction}."
    if kind == "all-to-all" and not has_all_to_all(size):
        yield "peers", f"all-to-all needs 2, 4, 8, 16 or a multiple of 32 ranks, not {size}."
    if kind in ("send", "receive"):
        if "any_source" in call.name:
            yield "peers", "A receive must name its sender."
        if not all(tensor.is_contiguous() for tensor in call.sent):
            yield "peers", f"A {kind} needs a contiguous tensor."
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
        # The second is torch's pipeline, which batches whenever traffic runs both ways.
        if {"batch_isend_irecv", "_batch_p2p"}.isdisjoint(callers):
            yield "peers", f"A {kind} outside batch_isend_irecv can hang."


def check_attention(obstacle: str | None, length: int) -> Findings:
    # Below one of the kernel's tiles, the score matrix is no larger than what the kernel holds.
    if obstacle and length >= FLASH_TILE:
        yield "attention", f"Attention builds the whole score matrix, because {obstacle}."
    if not obstacle and length % _PROMISED:
        yield "attention", f"AWS promises the kernel for multiples of {_PROMISED}, not {length}."
