"""How many ranks go to each kind of parallelism, and whether the model can be split that way."""

import math
from dataclasses import dataclass

from ..common.errors import UserError
from ..models.base import Model
from .config import ParallelConfig


@dataclass(frozen=True)
class Layout:
    """Ranks are numbered in the order of the first five fields, `tp` changing fastest."""

    pp: int = 1
    replicate: int = 1
    shard: int = 1
    cp: int = 1
    tp: int = 1
    ep: int = 1
    stages_per_rank: int = 1

    @property
    def degrees(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("pp", "replicate", "shard", "cp", "tp")}

    @property
    def ranks(self) -> int:
        return math.prod(self.degrees.values())

    @property
    def data_ranks(self) -> int:
        """How many ways a batch is split."""
        return self.replicate * self.shard

    @property
    def fsdp_ranks(self) -> int:
        """How many ways weights are sharded: ranks that split a context also split the weights."""
        return self.shard * self.cp

    def __str__(self) -> str:
        labels = {"replicate": "replicate", "shard": "FSDP"}
        degrees = self.degrees | {"ep": self.ep}
        parts = [f"{labels.get(name, name.upper())} {n}" for name, n in degrees.items() if n > 1]
        return " x ".join(parts) or "one process"


def resolve_layout(config: ParallelConfig, ranks: int, default_tp: int = 1) -> Layout:
    tp = config.tp or default_tp
    stated = {"pp": config.pp, "replicate": config.replicate, "cp": config.cp, "tp": tp}
    stated["shard"] = config.shard or 1
    product = math.prod(stated.values())
    if ranks % product or (config.shard and product != ranks):
        keys = " x ".join(f"parallel.{name}={n}" for name, n in stated.items() if n > 1)
        need = f"exactly {product}" if config.shard else f"a multiple of {product}"
        raise UserError(
            f"{keys or 'parallel.shard=1'} needs {need} ranks, but the job has {ranks}. "
            "Change the degrees, or the number of ranks (torchrun --nproc-per-node)."
        )
    stated["shard"] = config.shard or ranks // product
    return Layout(**stated, ep=config.ep, stages_per_rank=config.stages_per_rank)


def check_layout(layout: Layout, model: Model, seq_len: int) -> None:
    if layout.tp == 1:
        return
    if not model.split_sizes():
        raise UserError(f"parallel.tp={layout.tp}: this model has no TP plan. Use parallel.tp=1.")
    sizes = model.split_sizes() | {"sequence length (data.seq_len)": seq_len}
    for name, size in sizes.items():
        if size % layout.tp:
            largest = math.gcd(*sizes.values())
            legal = ", ".join(str(n) for n in range(1, largest + 1) if largest % n == 0)
            raise UserError(
                f"parallel.tp={layout.tp} does not divide the {name}, {size}. "
                f"This model takes parallel.tp of {legal}."
            )
