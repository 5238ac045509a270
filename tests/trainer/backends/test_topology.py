import pytest

from myelin.common.errors import UserError
from myelin.parallel.layout import Layout
from myelin.trainer.backends.neuron import Neuron
from myelin.trainer.backends.topology import unlinked_group
from tests.support.ranks import run_ranks
from tests.support.steps import Rig, assert_close

TRN2, TRN3 = Neuron("trn2"), Neuron("trn3")


@pytest.mark.parametrize(
    "layout",
    [
        Layout(),
        Layout(shard=4),
        Layout(shard=64),
        Layout(shard=16, tp=4),
        Layout(shard=8, tp=8),
        Layout(shard=64, tp=4),
        Layout(replicate=4, shard=16, tp=4),
        Layout(pp=2, shard=16, tp=4),
    ],
    ids=str,
)
def test_shapes_that_aws_publishes_pass_without_a_warning(layout):
    TRN2.check_layout(layout)
    assert TRN2.layout_warning(layout) is None


@pytest.mark.parametrize(
    "layout",
    [
        Layout(shard=32, tp=2),
        Layout(shard=4, tp=16),
        Layout(shard=32, tp=8),
        Layout(shard=4, cp=4, tp=4),
        Layout(shard=64, ep=16),
        Layout(shard=16),
    ],
    ids=str,
)
def test_other_linked_shapes_pass_with_a_warning(layout):
    TRN2.check_layout(layout)
    assert str(layout) in TRN2.layout_warning(layout)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (Layout(shard=2, tp=8), "fsdp group would be on chips 0, 2,"),
        (Layout(replicate=2, shard=32), "replicate group would be on chips 0, 8,"),
        (Layout(shard=64, ep=8), "expert_fsdp group would be on chips 0, 2, 4,"),
        (Layout(shard=4, cp=3), "parallel.cp=3 needs an all-to-all"),
    ],
    ids=str,
)
def test_shapes_that_fail_are_refused(layout, message):
    with pytest.raises(UserError, match=message):
        TRN2.check_layout(layout)


def test_tp8_needs_the_chip_pairs_and_gets_the_groups_that_aws_lists():
    layout = Layout(shard=8, tp=8)
    assert unlinked_group(layout, range(64), 4) == ("fsdp", list(range(0, 16, 2)))
    order = TRN2.rank_order(layout)
    assert order[:8] == [0, 1, 2, 3, 48, 49, 50, 51]
    assert order[::8] == [0, 4, 8, 12, 16, 20, 24, 28]
    assert sorted(TRN2.rank_order(Layout(shard=32, tp=8))) == list(range(256))


def test_a_switch_links_any_chips():
    TRN3.check_layout(Layout(replicate=2, shard=32))
    assert TRN3.rank_order(Layout(shard=8, tp=8)) is None


def _observe_in_both_orders():
    rig, steps = Rig(), []
    for order in (None, [0, 3, 1, 2]):  # as with the chip pairs, one FSDP group descends
        rig.backend.rank_order = lambda layout, order=order: order
        trial = rig.build(["parallel.tp=2"])
        steps.append(trial.train(1))
    return *steps, trial.step.mesh.group("tp").rank


def test_a_reordered_mesh_gives_the_same_gradients():
    results = run_ranks(4, _observe_in_both_orders)
    assert [tp_rank for *_, tp_rank in results] == [0, 0, 1, 1]
    (loss, _, gradients), (reordered_loss, _, reordered), _ = results[0]
    assert reordered_loss == pytest.approx(loss, rel=1e-6)
    assert_close(reordered, gradients)
