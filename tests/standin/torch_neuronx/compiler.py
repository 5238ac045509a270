"""`torch.compile(backend="neuron")`: traces forward and backward, then runs the graphs as is."""

import torch._dynamo
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd

graphs = []


def _keep(graph, inputs):
    assert not any(isinstance(x, torch.SymInt) for x in inputs), "Neuron has no dynamic shapes"
    graphs.append(graph)
    return make_boxed_func(graph.forward)


@torch._dynamo.register_backend(name="neuron")
def _compile(graph, inputs, **options):
    partition = min_cut_rematerialization_partition
    return aot_autograd(fw_compiler=_keep, partition_fn=partition)(graph, inputs)
