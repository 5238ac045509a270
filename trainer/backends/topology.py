"""Which groups of ranks Trainium's chips can form.

A Trn2 node's 16 chips are a 4 x 4 torus, and a collective needs its chips to be linked among
themselves. Otherwise it fails, after compilation, with `no_hier no_mesh`.
"""

from collections import defaultdict
from collections.abc import Sequence

from ...parallel.layout import Layout

CHIPS_PER_NODE = 16
_SIDE = 4
# AWS's placement for TP across two chips. Each pair is linked, and so are all the first members
# and all the second members.
_PAIRS = ((0, 12), (1, 13), (2, 14), (3, 15), (4, 8), (5, 9), (6, 10), (7, 11))


def paired_order(ranks: int, ranks_per_chip: int) -> list[int]:
    """The rank at each place of the mesh, on whole nodes."""
    return [
        node + chip * ranks_per_chip + core
        for node in range(0, ranks, CHIPS_PER_NODE * ranks_per_chip)
        for pair in _PAIRS
        for chip in pair
        for core in range(ranks_per_chip)
    ]


def axes(layout: Layout) -> dict[str, tuple[int, int]]:
    """The size of each axis of the mesh, and the distance between the places along it."""
    tp, fsdp, ep = layout.tp, layout.fsdp_ranks, layout.ep
    return {
        "tp": (tp, 1),
        "cp": (layout.cp, tp),
        "fsdp": (fsdp, tp),
        "ep": (ep, tp),
        "expert_fsdp": (fsdp // ep if ep > 1 else 1, ep * tp),
        "replicate": (layout.replicate, fsdp * tp),
        "pp": (layout.pp, layout.ranks // layout.pp),
    }


def has_all_to_all(ranks: int) -> bool:
    return ranks in (2, 4, 8, 16) or ranks % 32 == 0


def unlinked_group(
    layout: Layout, order: Sequence[int], ranks_per_chip: int
) -> tuple[str, list[int]] | None:
    """The first group whose chips are not linked within a node: its axis, and those chips."""
    for axis, (size, stride) in axes(layout).items():
        groups = defaultdict(set)
        # Pipeline stages only send and receive, over EFA.
        for place, rank in enumerate(order if size > 1 and axis != "pp" else ()):
            node, chip = divmod(rank // ranks_per_chip, CHIPS_PER_NODE)
            groups[place // (size * stride), place % stride, node].add(chip)
        for chips in dict.fromkeys(map(frozenset, groups.values())):
            if not _are_linked(chips):
                return axis, sorted(chips)
    return None


def _are_linked(chips: frozenset[int]) -> bool:
    reached = {min(chips)}
    for _ in chips:
        reached |= {chip for chip in chips if any(_hops(chip, own) == 1 for own in reached)}
    return reached == chips


def _hops(one: int, other: int) -> int:
    gaps = (a - b for a, b in zip(divmod(one, _SIDE), divmod(other, _SIDE), strict=True))
    return sum(min(gap % _SIDE, -gap % _SIDE) for gap in gaps)
