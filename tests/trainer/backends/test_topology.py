import pytest

from myelin.common.errors import UserError
from myelin.parallel.layout import Layout
from myelin.trainer.backends.neuron import Neuron
from myelin.trainer.backends.topology import unlinked_group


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
    Neuron("trn2").check_layout(layout)
    assert Neuron("trn2").layout_warning(layout) is None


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
    Neuron("trn2").check_layout(layout)
    assert str(layout) in Neuron("trn2").layout_warning(layout)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (Layout(shard=2, tp=8), "FSDP group would be on chips 0, 2,"),
        (Layout(replicate=2, shard=32), "replicate group would be on chips 0, 8,"),
        (Layout(shard=64, ep=8), "experts' FSDP group would be on chips 0, 2, 4,"),
        (Layout(shard=4, cp=3), "parallel.cp=3 needs an all-to-all"),
    ],
    ids=str,
)
def test_shapes_that_fail_are_refused(layout, message):
    with pytest.raises(UserError, match=message):
        Neuron("trn2").check_layout(layout)


def test_tp8_needs_the_chip_pairs_and_gets_the_groups_that_aws_lists():
    layout = Layout(shard=8, tp=8)
    assert unlinked_group(layout, range(64), 4) == ("FSDP", list(range(0, 16, 2)))
    order = Neuron("trn2").rank_order(layout)
    assert order[:8] == [0, 1, 2, 3, 48, 49, 50, 51]
    assert order[::8] == [0, 4, 8, 12, 16, 20, 24, 28]
    assert sorted(Neuron("trn2").rank_order(Layout(shard=32, tp=8))) == list(range(256))


def test_a_switch_links_any_chips():
    Neuron("trn3").check_layout(Layout(replicate=2, shard=32))
    assert Neuron("trn3").rank_order(Layout(shard=8, tp=8)) is None
