"""An estimate of a step's time from data sheets and stated assumptions. Nothing here is measured.

It needs no trace, so it can rank hundreds of setups. The tests hold its byte counts to traces.
"""

import math
from dataclasses import dataclass

from ..backends.target import Target
from ..backends.topology import axes
from ..setup import Setup
from .calls import bytes_sent

EFFICIENCY = 0.4  # of peak FLOP/s, while computing
_LINK_EFFICIENCY = 0.7
_HOP_SECONDS = 20e-6  # a collective over n ranks takes log2(n) of them


@dataclass(frozen=True)
class Speed:
    efficiency: float
    compute_s: float
    communication_s: float  # none of it overlapped with compute
    pipeline_idle_s: float
    step_s: float
    tokens_per_s: float
    mfu: float
    run_s: float | None  # the steps of an epoch are known only once the data is read
    step_cost: float | None
    run_cost: float | None


def estimate_speed(
    setup: Setup, target: Target, efficiency: float, price: float | None
) -> Speed | None:
    """`price` is that of one node for an hour."""
    if not (instance := target.instance):
        return None
    layout, footprint, train = setup.layout, setup.footprint, setup.footprint.config.train
    peak = instance.chip.bf16_tflops * 1e12 / instance.chip.ranks * layout.ranks
    flops = footprint.flops_per_token + _extra_flops(setup)
    compute = setup.slots * setup.tokens_per_sample * flops / (peak * efficiency)
    sending = idle = 0.0
    for axis, (size, calls) in traffic(setup).items():
        degree, stride = axes(layout)[axis]
        sending += size / _rate(target, degree, stride) + calls * math.log2(degree) * _HOP_SECONDS
    if layout.pp > 1:
        costs = [float(footprint.parts(rank, layout)[0]) for rank in range(layout.pp)]
        costs[-1] += setup.model.head_cost()
        filling = (layout.pp - 1) / (setup.accumulation * layout.stages_per_rank)
        idle = (compute + sending) * (max(costs) * layout.pp / sum(costs) * (1 + filling) - 1)
    seconds = compute + sending + idle
    tokens_per_s = train.global_batch * setup.tokens_per_sample / seconds
    mfu = tokens_per_s * footprint.flops_per_token / peak
    cost = price and price * target.nodes * seconds / 3600
    run, run_cost = (None if train.epochs else x and x * train.steps for x in (seconds, cost))
    return Speed(
        efficiency, compute, sending, idle, seconds, tokens_per_s, mfu, run, cost, run_cost
    )


def traffic(setup: Setup) -> dict[str, tuple[float, float]]:
    """The bytes that the first rank sends in a step, and its calls, by axis."""
    layout, execution, count = setup.layout, setup.execution, setup.accumulation
    footprint, size, shape = setup.footprint, execution.dtype.itemsize, setup.footprint.shape
    depth, block, outside = footprint.parts(0, layout)
    own = block * depth + outside
    seen = setup.micro_batch * setup.tokens_per_sample / layout.cp
    hidden = seen * footprint.width * size
    modes = footprint.modes(execution)
    selective, full = modes.get("selective", 0), modes.get("full", 0)

    def each_block(kind: str, degree: int, payload: float, calls: float) -> tuple[float, float]:
        return bytes_sent(kind, payload, degree) * calls * depth * count, calls * depth * count

    reductions = count if execution.reshard or execution.traced else 1
    gathers = reductions * (1 + execution.reshard)
    experts = own.in_experts / max(own.total, 1) * (layout.ep > 1)
    gathered = own.total * gathers - outside.total * (gathers - reductions) * execution.traced
    moved = (gathered * size + own.trainable * 4 * reductions) / layout.fsdp_ranks
    calls = (depth + 2) * (gathers + reductions)
    gradients = own.trainable * 4 / layout.fsdp_ranks
    ends = 4 / max(depth, 1) / min(layout.pp, 2)  # the embedding's and the head's, per block
    by_axis = {
        "tp": each_block("reduce-scatter", layout.tp, hidden, 8 + selective + 3 * full + ends),
        "fsdp": (moved * (1 - experts) * (layout.fsdp_ranks - 1), calls),
        "expert_fsdp": (moved * experts * (layout.fsdp_ranks // layout.ep - 1), calls),
        "ep": each_block("all-gather", layout.ep, hidden, 4 + 2 * (selective + full)),
        "replicate": (bytes_sent("all-reduce", gradients, layout.replicate), depth + 2),
    }
    if shape and layout.cp > 1:
        heads = shape.heads / layout.tp + math.lcm(shape.kv_heads // layout.tp, layout.cp)
        payload = seen * heads * shape.head_dim * size
        by_axis["cp"] = each_block("all-to-all", layout.cp, payload, 4 + 2 * full)
    if layout.pp > 1:
        sends = count * (2 * layout.stages_per_rank - 1)
        by_axis["pp"] = hidden / layout.tp * sends, sends
    return {axis: sent for axis, sent in by_axis.items() if sent[0]}


def _extra_flops(setup: Setup) -> float:
    """Per token: recomputation, and experts' rows that are only padding."""
    footprint = setup.footprint
    shape, modes = footprint.shape, footprint.modes(setup.execution)
    selective, full = modes.get("selective", 0), modes.get("full", 0)
    if not shape:
        return footprint.flops_per_token / 3 * (selective + full)
    units, padding = shape.ffn_width, 0.0
    if shape.experts:
        units = shape.experts.active * shape.experts.width
        if not footprint.kernels.has_grouped_matmul:
            tokens = setup.micro_batch * setup.tokens_per_sample
            rows = footprint.expert_rows(setup.layout, tokens)[0] * setup.layout.cp / tokens
            padding = rows * shape.experts.width - units
    per_unit = 2 * shape.width * shape.depth  # of one matrix, forward
    blocks = (footprint.flops_per_token - 6 * shape.vocab_size * shape.width) / 3
    repeated = selective * 2 * per_unit * units + full * (blocks - per_unit * units)
    return repeated + per_unit * padding * (9 + 3 * (selective + full))


def _rate(target: Target, degree: int, stride: int) -> float:
    """Bytes a second, from one rank to the next along an axis."""
    assert target.instance
    chip = target.instance.chip
    rate = chip.link_gb_per_s * 1e9 / 2 / chip.ranks
    match target.link([0, (degree - 1) * stride]):
        case "within a chip":  # not published: taken as twice a rank's share of the links
            rate *= 2
        case "network":  # each of a node's rings crosses its network once
            rings = min(stride, target.world.local_size)
            rate = min(rate, target.instance.efa_gbit_per_s * 1e9 / 8 / rings)
    return rate * _LINK_EFFICIENCY
