"""Which groups of ranks Trainium's chips can form.

A Trn2 node's 16 chips are a 4 x 4 torus, and a collective needs its chips to be linked among
themselves. Otherwise it fails, after compilation, with `no_hier no_mesh`.
"""

from collections.abc import Iterator, Sequence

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


def unlinked_group(
    layout: Layout, order: Sequence[int], ranks_per_chip: int
) -> tuple[str, list[int]] | None:
    """The first group whose chips are not linked within a node: its purpose, and those chips."""
    for purpose, group in _groups(layout, order):
        nodes: dict[int, set[int]] = {}
        for rank in group:
            node, chip = divmod(rank // ranks_per_chip, CHIPS_PER_NODE)
            nodes.setdefault(node, set()).add(chip)
        for chips in nodes.values():
            if not _are_linked(chips):
                return purpose, sorted(chips)
    return None


def _groups(layout: Layout, order: Sequence[int]) -> Iterator[tuple[str, Sequence[int]]]:
    """Every group that runs collectives. Pipeline stages only send and receive, over EFA."""
    tp, fsdp, ep = layout.tp, layout.fsdp_ranks, layout.ep
    sizes_and_strides = {
        "TP": (tp, 1),
        "CP": (layout.cp, tp),
        "FSDP": (fsdp, tp),
        "EP": (ep, tp),
        "experts' FSDP": (fsdp // ep, ep * tp),
        "replicate": (layout.replicate, fsdp * tp),
    }
    for purpose, (size, stride) in sizes_and_strides.items():
        if size > 1:
            for first in range(layout.ranks):
                if first // stride % size == 0:
                    yield purpose, order[first : first + size * stride : stride]


def _are_linked(chips: set[int]) -> bool:
    reached, frontier = set(), {min(chips)}
    while frontier:
        reached |= frontier
        frontier = {near for chip in frontier for near in _neighbours(chip)} & (chips - reached)
    return reached == chips


def _neighbours(chip: int) -> list[int]:
    row, column = divmod(chip, _SIDE)
    steps = ((0, 1), (0, -1), (1, 0), (-1, 0))
    return [(row + down) % _SIDE * _SIDE + (column + right) % _SIDE for down, right in steps]
