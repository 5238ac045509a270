"""A stand-in for torch-neuronx: a real `neuron` device whose memory is the host's.

With `tests/standin` on PYTHONPATH, `import torch` loads it as it would the real package. It
tests plumbing, and enforces the start-up order and limits that AWS documents. It says nothing of
Neuron's operator coverage, compiler, numerics or speed. It changes the whole process for good.

STANDIN_DEVICES sets the number of devices (1), STANDIN_TARGET the chip (trn2).
"""

import os

ENVIRONMENT_AT_IMPORT = dict(os.environ)


def autoload():
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    from . import runtime

    _setup_privateuseone_for_python_backend("neuron", backend_module=runtime)

    from . import compiler, distributed, operators, storage  # noqa: F401
