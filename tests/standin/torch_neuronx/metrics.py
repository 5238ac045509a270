"""Keeps a NEFF cache of descriptions: one for each graph, and for each eager operator and shape."""

import contextlib
import hashlib
import os
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

fallbacks, missed = set(), []
_loaded, _graphs_running = set(), []


def get_counter_value(name):
    assert name == "CompilationCache.PersistentMisses"
    counts = os.environ.get("TORCH_NEURONX_METRICS_ENABLED") == "1"
    return len(missed) if counts and missed else None


def compile_once(code, inputs):
    tensors = [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor)]
    key = code, *((tuple(x.shape), x.dtype) for x in tensors)
    if key not in _loaded and (folder := os.environ.get("TORCH_NEURONX_NEFF_CACHE_DIR")):
        _loaded.add(key)
        file = Path(folder, hashlib.sha256(repr(key).encode()).hexdigest())
        if not file.exists():
            missed.append(key)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(repr(key))


def count_operator(operator, args):
    name = operator._schema.name
    if _graphs_running or name.startswith(("c10d::", "aten::empty", "aten::_local_scalar")):
        return
    if name in os.environ.get("STANDIN_FALLBACKS", "").split():
        fallbacks.add(name)
    compile_once(name, args)


@contextlib.contextmanager
def inside_graph():
    _graphs_running.append(None)
    try:
        yield
    finally:
        _graphs_running.pop()
