"""Picks the backend. Free of torch until it has set the variables that torch reads on import."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .base import Backend

_NEURON_DEFAULTS = {
    # The guides disagree on the default; one as short as 2 s would end a long step.
    "NEURON_RT_EXEC_TIMEOUT": "600",
    # Fail rather than copy a stray CPU tensor into a compiled graph on every call.
    "TORCH_NEURONX_DYNAMO_DISABLE_CPU_AUTOCOPY": "1",
    # The default is under /tmp, where a reboot loses hours of compilation.
    "TORCH_NEURONX_NEFF_CACHE_DIR": str(Path.home() / ".cache/myelin/neff"),
}


def choose_backend(device: str) -> "Backend":
    if device in ("auto", "neuron"):
        for name, value in _NEURON_DEFAULTS.items():
            os.environ.setdefault(name, value)

    import torch

    if device == "auto":
        # Neuron hardware without its software is an error, not a reason to train on the CPU.
        has_neuron = Path("/dev/neuron0").exists() or (
            hasattr(torch, "neuron") and torch.get_device_module("neuron").is_available()
        )
        device = "neuron" if has_neuron else "cuda" if torch.cuda.device_count() else "cpu"
    if device == "neuron":
        from .neuron import Neuron

        return Neuron()
    if device == "cuda":
        from .cuda import Cuda

        return Cuda()
    from .cpu import Cpu

    return Cpu()
