"""`torch.compile(backend="neuron")`: traces forward and backward, then runs the graphs as is."""

import os
import re

import torch._dynamo
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd

from . import metrics

graphs = []


def _keep(graph, inputs):
    assert not any(isinstance(x, torch.SymInt) for x in inputs), "Neuron has no dynamic shapes"
    graphs.append(graph)
    metrics.compile_once(re.sub(r"'(\d+)'\)", _group_pattern, graph.code), inputs)
    outputs = [node and node.meta["val"] for node in graph.graph.output_node().args[0]]

    def run(*args):
        with metrics.inside_graph():
            if os.environ.get("TORCH_NEURONX_COMPILE_ONLY") == "1":
                return [_placeholder(output) for output in outputs]
            return graph.forward(*args)

    return make_boxed_func(run)


def _group_pattern(name):
    """AWS's backend replaces a group's name with all the groups along its axis of the mesh."""
    group = torch.distributed.distributed_c10d._resolve_process_group(name[1])
    ranks = torch.distributed.get_process_group_ranks(group)
    return f"{[rank - ranks[0] for rank in ranks]})"


def _placeholder(like):
    """What AWS's compile-only mode returns: one element, stretched."""
    if like is None:
        return None
    return torch.empty((), dtype=like.dtype, device=like.device).expand(like.shape)


@torch._dynamo.register_backend(name="neuron")
def _compile(graph, inputs, **options):
    partition = min_cut_rematerialization_partition
    return aot_autograd(fw_compiler=_keep, partition_fn=partition)(graph, inputs)
