"""How many ranks go to each kind of parallelism, and whether the model can be split that way."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise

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

    def micro_batches(self, needed: int) -> int:
        """How many a step runs, with any padding that the pipeline's schedule demands."""
        if self.stages_per_rank > 1:
            return math.ceil(needed / self.pp) * self.pp
        return max(needed, self.pp)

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


def balance_stages(blocks: int, stages: int, head_cost: float) -> list[range]:
    """The blocks of each stage, so that the slowest is as quick as can be. A block costs 1."""

    def cost(in_last: int) -> float:
        return max(in_last + head_cost, -(-(blocks - in_last) // (stages - 1)))

    in_last = min(reversed(range(blocks - stages + 2)), key=cost)
    even, extra = divmod(blocks - in_last, stages - 1)
    # Early stages hold the most activations, so later ones take the extra blocks.
    sizes = [even] * (stages - 1 - extra) + [even + 1] * extra + [in_last]
    return [range(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]


def check_layout(layout: Layout, model: Model, seq_len: int) -> None:
    split, length = model.split_sizes(), {"sequence length (data.seq_len)": seq_len}
    _check_divides("tp", layout.tp, split and split | length, "has no TP plan")
    per_rank = {"attention heads": model.context_heads} | length
    per_rank = {f"{name} per TP rank": size // layout.tp for name, size in per_rank.items()}
    _check_divides(
        "cp", layout.cp, per_rank if model.context_heads else {}, "is not a native decoder"
    )
    experts = {"number of experts": model.expert_count, "ranks of shard x cp": layout.fsdp_ranks}
    _check_divides("ep", layout.ep, experts if model.expert_count else {}, "has no native experts")
    stages = layout.pp * layout.stages_per_rank
    if layout.pp == 1 and stages > 1:
        raise UserError("parallel.stages_per_rank needs a pipeline. Set parallel.pp as well.")
    if layout.pp > 1 and type(model).stage is Model.stage:
        raise UserError(f"parallel.pp={layout.pp}: this model has no stages. Use parallel.pp=1.")
    if stages > len(model.blocks()) + 1:
        raise UserError(
            f"parallel.pp x parallel.stages_per_rank makes {stages} stages, but the model has only "
            f"{len(model.blocks())} blocks and a head. Use fewer stages."
        )


def _check_divides(key: str, degree: int, sizes: dict[str, int], if_none: str) -> None:
    if degree > 1 and not sizes:
        raise UserError(f"parallel.{key}={degree}: this model {if_none}. Use parallel.{key}=1.")
    for name, size in sizes.items():
        if size % degree:
            largest = math.gcd(*sizes.values())
            legal = ", ".join(str(n) for n in range(1, largest + 1) if largest % n == 0)
            raise UserError(
                f"parallel.{key}={degree} does not divide the {name}, {size}. "
                f"Here parallel.{key} can be {legal}."
            )
