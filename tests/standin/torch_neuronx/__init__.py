"""A stand-in for torch-neuronx: a real `neuron` device whose memory is the host's.

With `tests/standin` on PYTHONPATH, `import torch` loads it as it would the real package. It
tests plumbing, and enforces the start-up order and limits that AWS documents. It says nothing of
Neuron's operator coverage, compiler, numerics or speed. It changes the whole process for good.

STANDIN_DEVICES sets the number of devices (1), STANDIN_TARGET the chip (trn2).
STANDIN_FALLBACKS names operators, such as `aten::cat`, to report as CPU fallbacks.
STANDIN_BROKEN names a rank whose matmuls are wrong.
"""

import os

ENVIRONMENT_AT_IMPORT = dict(os.environ)


def autoload():
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    from . import runtime

    _setup_privateuseone_for_python_backend("neuron", backend_module=runtime)

    from . import compiler, distributed, operators, storage  # noqa: F401


def get_fallback_ops():
    from .metrics import fallbacks

    return sorted(fallbacks)


def nki_op(name, mutates_args):
    import torch

    def define(function):
        operator = torch.library.custom_op(name, function, mutates_args=mutates_args)
        operator.register_fake(function)
        return operator

    return define


def wrap_nki(kernel):
    """A kernel is launched on the cores of one rank: `wrapped[(cores,)](...)`."""
    from .utils import get_logical_neuron_cores

    return {(int(get_logical_neuron_cores()),): kernel}
