"""How the settings ask for the model to be run, checked against the device and the model."""

import torch

from ..common.errors import UserError
from ..models import fp8
from ..models.base import Model
from ..parallel.layout import Layout
from ..parallel.sharded import Execution
from .backends.base import Backend
from .config import Config


def requested_execution(
    config: Config, backend: Backend, model: Model, layout: Layout, precision: str
) -> Execution:
    """Everything but recomputation and resharding, which depend on what fits."""
    compiles = backend.compiles_by_default if config.compile == "auto" else config.compile
    asked = {
        "precision=fp8": precision == "fp8",
        "optimizer.compact=true": config.optimizer.compact,
        "speed.replay=true": config.speed.replay,
        "speed.flex_attention=true": config.speed.flex_attention,
    }
    for option in (option for option, is_asked in asked.items() if is_asked):
        if not backend.supports(option):
            raise UserError(f"{option} does not run on this {backend.name} device. Leave it out.")
    if precision == "fp8":
        _check_fp8(model, layout, config.data.seq_len)
    if config.optimizer.compact and (precision == "fp32" or config.optimizer.name != "adamw"):
        raise UserError("optimizer.compact=true needs optimizer=adamw, and precision=bf16 or fp8.")
    if config.speed.replay and layout.ranks > 1 and (layout.pp > 1 or not config.parallel.traced):
        raise UserError("speed.replay=true on several ranks needs parallel.traced and no pipeline.")
    if config.speed.flex_attention and not compiles:
        raise UserError("speed.flex_attention=true needs a compiled step. Add compile=true.")
    if config.parallel.traced and not compiles:
        raise UserError("parallel.traced=true needs a compiled step. Add compile=true.")
    if layout.ep > 1 and not config.parallel.traced and torch.__version__ < "2.13":
        raise UserError("parallel.ep needs torch 2.13 or later, or parallel.traced=true.")
    return Execution(
        dtype=torch.float32 if precision == "fp32" else torch.bfloat16,
        weight_dtype=torch.bfloat16 if config.optimizer.compact else torch.float32,
        fp8=precision == "fp8",
        traced=config.parallel.traced,
        compile=backend.compile if compiles else None,
        replay=config.speed.replay,
        flex_attention=config.speed.flex_attention,
    )


def _check_fp8(model: Model, layout: Layout, seq_len: int) -> None:
    layers = fp8.fp8_candidates(model)
    if not layers:
        raise UserError("precision=fp8: this model has no plain linear layers in blocks. Use bf16.")
    multiple = fp8.ALIGNMENT * layout.tp
    sizes = {size for layer in layers for size in layer.weight.shape}
    if odd := sorted(size for size in sizes if size % multiple):
        raise UserError(f"precision=fp8 needs widths that {multiple} divides, not {odd}. Use bf16.")
    if seq_len % (fp8.ALIGNMENT * layout.cp):
        raise UserError(
            f"precision=fp8 needs a data.seq_len that {fp8.ALIGNMENT * layout.cp} divides."
        )
