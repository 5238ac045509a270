import itertools

import pytest

from myelin.common.errors import UserError
from myelin.parallel.layout import balance_stages
from myelin.parallel.recompute import block_modes
from myelin.trainer.backends.cpu import Cpu
from myelin.trainer.settings.compose import compose
from myelin.trainer.setup import decide
from myelin.trainer.world import World
from tests.support.steps import MOE, SMALL


@pytest.mark.parametrize(
    ("ranks", "overrides", "message"),
    [
        (2, "parallel.tp=4", "parallel.tp=4 needs a multiple of 4 ranks, but the job has 2"),
        (4, "parallel.shard=2", "needs exactly 2 ranks, but the job has 4"),
        (3, "parallel.tp=3", "does not divide the attention heads, 8. Here parallel.tp can be 1,"),
        (8, "parallel.tp=8", "does not divide the key-value heads, 4"),
        (2, "parallel.tp=2 data.seq_len=15", "data.seq_len"),
        (16, "parallel.tp=4 parallel.cp=4", "attention heads per TP rank, 2"),
        (2, "parallel.ep=2", "has no native experts"),
        (4, f"parallel.ep=4 {MOE}", "does not divide the number of experts, 6"),
        (2, f"parallel.ep=3 {MOE}", "ranks of shard x cp, 2"),
        (5, "parallel.pp=5", "5 stages, but the model has only 3 blocks"),
        (1, "parallel.stages_per_rank=2", "needs a pipeline"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_the_reason(ranks, overrides, message):
    with pytest.raises(UserError) as refusal:
        decide(compose([*SMALL, *overrides.split()]), Cpu(), World(size=ranks), None)
    assert message in str(refusal.value)


@pytest.mark.parametrize("head", [0.0, 0.4, 2.5, 30.0])
def test_no_split_into_stages_has_a_quicker_slowest_stage(head):
    def slowest(sizes):
        return max(*sizes[:-1], sizes[-1] + head)

    for blocks, stages in itertools.product(range(3, 10), (2, 3, 4)):
        split = balance_stages(blocks, stages, head)
        assert [block for stage in split for block in stage] == list(range(blocks))
        every = itertools.product(range(blocks + 1), repeat=stages)
        best = min(slowest(sizes) for sizes in every if sum(sizes) == blocks)
        assert slowest([len(stage) for stage in split]) == best


def test_a_share_of_recomputation_is_spread_over_the_blocks():
    assert block_modes(4, "full", 0.5) == ["full", "selective"] * 2
    assert block_modes(4, "selective", 0.25) == ["selective", "none", "none", "none"]
