"""How the settings ask for the model to be run, checked against the device and the model."""

import torch

from ..common.errors import UserError
from ..models.base import Model
from ..models.decoder import Decoder
from ..models.fp8 import Fp8Matmul
from ..models.linear import linear_groups
from ..models.mlp import Mlp
from ..parallel.layout import Layout
from ..parallel.sharded import Execution
from .backends.base import Backend
from .config import Config

_LAUNCH_BOUND_PARAMETERS = 500e6  # larger models keep the device busy, and need the memory


def requested_execution(
    config: Config, backend: Backend, model: Model, layout: Layout, precision: str
) -> Execution:
    """Everything but recomputation and resharding, which depend on what fits."""
    compiles = backend.compiles_by_default if config.compile == "auto" else config.compile
    asked = {
        "precision=fp8": precision == "fp8",
        "optimizer.compact=true": config.optimizer.compact,
        "replay=true": config.replay is True,
    }
    for option in (option for option, is_asked in asked.items() if is_asked):
        if not backend.supports(option):
            raise UserError(f"{option} does not run on this {backend.name} device. Leave it out.")
    if precision == "fp8":
        _check_fp8(model, layout, config.data.seq_len)
    if config.optimizer.compact and (precision == "fp32" or config.optimizer.name != "adamw"):
        raise UserError("optimizer.compact=true needs optimizer=adamw, and precision=bf16 or fp8.")
    if config.replay is True and layout.ranks > 1:
        raise UserError("replay=true works on one device only. Leave it out.")
    if config.parallel.traced and not compiles:
        raise UserError("parallel.traced=true needs a compiled step. Add compile=true.")
    if layout.ep > 1 and not config.parallel.traced and torch.__version__ < "2.13":
        raise UserError("parallel.ep needs torch 2.13 or later, or parallel.traced=true.")
    gains_by_replay = _gains_by_replay(backend, model, layout)
    return Execution(
        dtype=torch.float32 if precision == "fp32" else torch.bfloat16,
        weight_dtype=torch.bfloat16 if config.optimizer.compact else torch.float32,
        fp8=precision == "fp8",
        traced=config.parallel.traced,
        compile=backend.compile if compiles else None,
        resident=precision != "fp32" and backend.keeps_weights_resident,
        replay=config.replay is True or (config.replay == "auto" and gains_by_replay),
        triton=backend.has_triton,
    )


def _gains_by_replay(backend: Backend, model: Model, layout: Layout) -> bool:
    """Only our own dense models are known never to wait for the device."""
    is_static = type(model) in (Decoder, Mlp) and not model.expert_count
    is_small = model.parameter_count() < _LAUNCH_BOUND_PARAMETERS
    return backend.supports("replay=true") and layout.ranks == 1 and is_static and is_small


def _check_fp8(model: Model, layout: Layout, seq_len: int) -> None:
    layers = [layer for group in linear_groups(model) for layer in group]
    if not layers:
        raise UserError("precision=fp8: this model has no plain linear layers in blocks. Use bf16.")
    multiple = Fp8Matmul.alignment * layout.tp
    sizes = {size for layer in layers for size in layer.weight.shape}
    if odd := sorted(size for size in sizes if size % multiple):
        raise UserError(f"precision=fp8 needs widths that {multiple} divides, not {odd}. Use bf16.")
    if seq_len % (Fp8Matmul.alignment * layout.cp):
        raise UserError(
            f"precision=fp8 needs a data.seq_len that {Fp8Matmul.alignment * layout.cp} divides."
        )
