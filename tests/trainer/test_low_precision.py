"""FP8 and compact optimizer state, on the CPU's emulation of both."""

import numpy as np
import pytest
import torch

from myelin.models.fp8 import Fp8Matmul
from myelin.models.kernels.rounding import dither, round_randomly
from myelin.models.linear import train_through
from myelin.models.matmul import GRADIENT
from myelin.trainer.optim.compact import _mix
from myelin.trainer.reporting.records import read_metrics
from tests.support import runs
from tests.support.ranks import myelin, run_ranks
from tests.support.steps import Rig, assert_close, relative_error

ALIGNED = "model.config.hidden_size=64 model.config.intermediate_size=96"


def second_step(layouts):
    """The gradients of a step whose scales come from the step before, and those scales."""
    rig, results = Rig(), []
    for layout in layouts:
        trial = rig.build(
            [*ALIGNED.split(), "model.config.initializer_range=0.05", *layout.split()]
        )
        trial.train(1, lr=0.0)
        state = trial.whole(trial.step.state())
        ranges = {key: row for key, row in state.items() if key.startswith("fp8_ranges")}
        results.append((trial.train(2)[2], ranges))
    return results


def test_fp8_gradients_are_near_fp32s_on_every_layout():
    (exact, _), *alone = run_ranks(
        1,
        second_step,
        [
            "",
            "precision=fp8",
            "precision=fp8 compile=true train.micro_batch=2 train.recompute=selective",
        ],
    )[0]
    layouts = ["parallel.shard=2 train.micro_batch=1", "parallel.tp=2", "parallel.pp=2"]
    layouts.append("parallel.tp=2 compile=true train.recompute=full")
    split = run_ranks(2, second_step, [f"precision=fp8 {layout}" for layout in layouts])[0]
    for gradients, ranges in alone + split:
        errors = [relative_error(gradients[name], exact[name]) for name in exact]
        assert 0.02 < np.median(errors) < max(errors) < 0.25  # e5m2 keeps three bits
        assert_close(ranges, alone[0][1], 0.2)
    # Other micro-batches round alike. TP's sums and a lone rank's casts differ before rounding.
    for (own, _), (other, _) in (alone, (split[0], split[2])):
        assert np.median([relative_error(own[name], other[name]) for name in exact]) < 0.01
    assert alone[0][1]["fp8_ranges.0"][0] < 64  # it moved from where it began


def first_step_with_outliers():
    """As in a pretrained model, some activations lie far beyond the first ranges."""
    rig, results = Rig(), []
    for precision, calibrates in (("fp32", True), ("fp8", True), ("fp8", False)):
        words = [*ALIGNED.split(), "model.config.initializer_range=0.05", f"precision={precision}"]
        trial = rig.build(words)
        for name, weight in trial.step.model.weights.items():
            factors = {"post_attention_layernorm": 512, "gate_proj": 1 / 512, "up_proj": 1 / 512}
            weight.local.mul_(factors.get(name.split(".")[-2], 1))
        if calibrates:
            trial.step.calibrate(trial.share(1))
        results.append(trial.train(1)[2])
    exact, *rounded = results
    return [max(relative_error(each[name], exact[name]) for name in exact) for each in rounded]


def test_calibration_keeps_outliers_from_being_clipped():
    calibrated, clipped = run_ranks(1, first_step_with_outliers)[0]
    assert calibrated < 0.25 < 0.5 < clipped


def test_a_gradient_that_leaps_is_not_clipped():
    matmul = Fp8Matmul(torch.device("cpu"))
    usual = matmul.ranges[GRADIENT]
    gradient = usual * torch.logspace(4, -20, 32, base=2).expand(16, -1)
    small = matmul.cast([gradient], GRADIENT)
    torch.testing.assert_close(small.rows.float() * small.unit, gradient, rtol=1 / 8, atol=0)


def test_the_heads_rounding_errors_cancel_when_all_tokens_predict_alike():
    torch.manual_seed(0)
    logits = (2 * torch.randn(64)).expand(4096, -1)
    targets = torch.multinomial(logits.softmax(1), 1)
    exact = logits.softmax(1) - torch.nn.functional.one_hot(targets[:, 0], 64)
    parts = logits, logits.logsumexp(1, keepdim=True), targets
    small = Fp8Matmul(torch.device("cpu")).cast(parts, GRADIENT, making="softmax_gradient")
    error = (small.rows.float() * small.unit - exact).sum(0)
    alike = (exact.to(torch.float8_e5m2).float() - exact).sum(0)
    assert alike.norm() > exact.sum(0).norm()
    assert error.norm() < alike.norm() / 16  # on this seed; others give a 6th to a 40th


def test_a_share_of_the_tokens_and_vocabulary_is_dithered_as_the_whole_is():
    gradient, targets = torch.rand(64, 100), torch.randint(100, (64, 1))
    share = dither(gradient[48:, 37:], targets[48:] - 37)
    assert torch.equal(share, dither(gradient, targets)[48:, 37:])


def test_fp8_lets_a_model_change_a_layers_output_in_place():
    layer = torch.nn.Linear(16, 16, bias=False).bfloat16()
    train_through(Fp8Matmul(torch.device("cpu")), [layer])
    x = torch.randn(1, 16, 16, dtype=torch.bfloat16, requires_grad=True)
    layer(x).clamp_(-0.5, 0.5).sum().backward()
    assert layer.weight.grad.any()


@pytest.mark.parametrize("option", ["precision=fp8", "precision=bf16 optimizer.compact=true"])
def test_a_resumed_run_is_bit_exact(option):
    overrides = [*ALIGNED.split(), *option.split(), "train.steps=6"]
    runs.train("whole", *overrides)
    runs.train("parts", *overrides, "train.stop_at=3")
    runs.train("parts", *overrides)
    runs.assert_identical(runs.state("parts"), runs.state("whole"))


def test_neuron_refuses_fp8():
    finished = myelin("train", "data=synthetic", "precision=fp8", standin=True, check=False)
    assert "precision=fp8 does not run on this neuron device" in finished.output


def test_random_rounding_is_unbiased():
    noise = _mix(torch.arange(2**18, dtype=torch.int32) ^ 12345)
    for value in (1.001, -1.001, 3e-7):
        rounded = round_randomly(torch.full((2**18,), value), noise, torch.bfloat16).double()
        assert len(rounded.unique()) == 2
        assert torch.equal(rounded, rounded.bfloat16().double())
        assert rounded.mean().item() == pytest.approx(value, rel=3e-5)


def weight_change(layouts):
    rig, changes = Rig(), []
    for layout in layouts:
        trial = rig.build(["precision=bf16", *layout.split()])
        before = trial.weights()
        for _ in range(10):
            trial.step(trial.share(1), 1e-4)  # well below the last digit of most weights
        after = trial.weights()
        changes.append(np.concatenate([(after[n] - before[n]).ravel() for n in before]))
    return changes


def test_compact_state_keeps_small_updates_on_average():
    layouts = ["", "optimizer.compact=true", "optimizer.compact=true parallel.tp=2 compile=true"]
    exact, *compact = run_ranks(2, weight_change, layouts)[0]
    for change in compact:
        assert change @ exact / (exact @ exact) == pytest.approx(1, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["precision=fp8", "precision=bf16 optimizer.compact=true"])
def test_real_text_trains(option, tmp_path):
    myelin(
        "train",
        *option.split(),
        "optimizer=adamw",
        "train.steps=20",
        "train.global_batch=4",
        "run.dir=run",
    )
    first, *_, last = (row["eval_loss"] for row in read_metrics(tmp_path / "run"))
    assert last < first - 1
