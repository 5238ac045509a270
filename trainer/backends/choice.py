"""Picks the backend. Free of torch until it has set the variables that torch reads on import."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ...common.errors import UserError
from ...common.files import cache_root
from .instances import Instance

if TYPE_CHECKING:
    from .base import Backend

_DRIVER = Path("/dev/neuron0")
COMPILE_ONLY = "TORCH_NEURONX_COMPILE_ONLY"
NEFF_CACHE = "TORCH_NEURONX_NEFF_CACHE_DIR"
INSTALL_NEURON = (
    "With Python 3.12+ and torch 2.13 or 2.14, run: pip install '.[neuron]' --extra-index-url "
    "https://pip.repos.neuron.amazonaws.com (or use the Neuron AMI, or device=cpu)."
)


def _neuron_defaults() -> dict[str, str]:
    return {
        # The guides disagree on the default; one as short as 2 s would end a long step.
        "NEURON_RT_EXEC_TIMEOUT": "600",
        # Fail rather than copy a stray CPU tensor into a compiled graph on every call.
        "TORCH_NEURONX_DYNAMO_DISABLE_CPU_AUTOCOPY": "1",
        "TORCH_NEURONX_METRICS_ENABLED": "1",  # counts cache misses
        # The default is under /tmp, which nodes do not share and a reboot clears. The cache's
        # locks stay there, as they must.
        NEFF_CACHE: str(cache_root() / "neff"),
    }


def compile_without_running(instance: Instance | None) -> None:
    """Call before `choose_backend`. Neuron then needs no device; other backends still run."""
    os.environ[COMPILE_ONLY] = "1"
    if instance and instance.chip.device == "neuron":
        os.environ["NEURON_PLATFORM_TARGET_OVERRIDE"] = instance.chip.name
        if not _DRIVER.exists():
            os.environ["NEURON_RT_FAKE_INSTANCE_TYPE"] = instance.name


def choose_backend(device: str) -> "Backend":
    if device in ("auto", "neuron"):
        for name, value in _neuron_defaults().items():
            os.environ.setdefault(name, value)
    try:
        import torch
    except RuntimeError as error:
        if "torch_neuronx" not in str(error):
            raise
        raise UserError(
            f"torch-neuronx failed to load: {error.__cause__}. Its first two version numbers must "
            "be torch's, and it needs aws-neuronx-runtime-lib. To use another device, set "
            "TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        ) from None

    if device == "auto":
        # Neuron hardware without its software is an error, not a reason to train on the CPU.
        has_neuron = _DRIVER.exists() or (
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
