"""What `auto` becomes on clusters of different sizes."""

import pytest

from myelin.common.errors import UserError
from myelin.trainer.backends.target import find_target
from myelin.trainer.settings.compose import compose
from myelin.trainer.setup import decide


def decided(overrides):
    config = compose(["data=synthetic", *overrides.split()])
    target = find_target(config)
    return decide(config, target.backend, target.world, None), target


@pytest.mark.parametrize(
    ("overrides", "layout", "recompute"),
    [
        ("recipe=llama8b", "FSDP 16 x TP 4", "selective"),
        ("recipe=llama8b cluster.nodes=16", "FSDP 256 x TP 4", "none"),
        ("recipe=llama8b cluster.instance=p5en.48xlarge", "FSDP 8", "none"),
        ("recipe=llama70b cluster.nodes=4", "FSDP 64 x TP 4", "full"),
        # With TP 4, half of the ranks would have no sequence.
        ("recipe=llama8b cluster.nodes=64", "FSDP 512 x TP 8", "none"),
        ("recipe=llama70b cluster.nodes=64", "FSDP 512 x TP 8", "selective"),
        ("recipe=smollm135m", "FSDP 64", "none"),
        # Only TP can shrink the activations of so long a sequence.
        ("recipe=llama1b data.seq_len=131072", "FSDP 16 x TP 4", "full"),
    ],
)
def test_the_defaults_leave_room_to_spare(overrides, layout, recompute):
    setup, target = decided(overrides)
    assert (str(setup.layout), setup.execution.recompute) == (layout, recompute)
    assert setup.memory.total < 0.8 * target.memory_bytes


def test_stated_settings_are_kept():
    stated = "parallel.tp=1 train.recompute=full train.micro_batch=1 parallel.reshard=true"
    setup, _ = decided(f"recipe=llama8b {stated}")
    execution = setup.execution
    assert (execution.recompute, execution.recompute_share, execution.reshard) == ("full", 1, True)
    assert (setup.layout.tp, setup.micro_batch, setup.accumulation) == (1, 1, 8)


def test_a_default_degree_is_not_blamed_for_a_refusal():
    with pytest.raises(UserError, match=r"^parallel\.replicate=3 needs"):
        decided("recipe=llama8b parallel.replicate=3")


def test_a_default_degree_that_the_precision_rules_out_is_passed_over():
    few = "device=cuda precision=fp8 train.global_batch=1 model.config.intermediate_size=8208"
    assert str(decided(f"recipe=llama1b {few}")[0].layout) == "FSDP 8"


def test_a_model_that_is_too_large_is_refused():
    with pytest.raises(UserError, match=r"8\.03B parameters\) does not fit"):
        decided("recipe=llama8b cluster.instance=trn2.3xlarge")


def test_masked_attention_is_refused_only_where_it_does_not_fit():
    setup, target = decided("recipe=llama8b data.isolate_documents=true")
    assert setup.misfit(target.world) is None
    assert "data.isolate_documents=false" in setup.misfit(target.world, masked=True)
    setup, target = decided("recipe=llama8b train.recompute=full parallel.reshard=true")
    assert setup.misfit(target.world, masked=True) is None
