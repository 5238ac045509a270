import os
import resource
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.runs import assert_identical, contents, losses, saved_steps, state, status, train
from tests.support.steps import MOE, assert_close


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def test_a_run_goes_on_across_layouts(uninterrupted):
    train("run", "train.stop_at=3")
    train("run", "train.stop_at=6", "parallel.tp=2", ranks=4)
    assert status("run") == {
        "format": 1,
        "state": "stopped",
        "reason": "train.stop_at",
        "step": 6,
        "resumed_from": 3,
        "saved_step": 6,
    }
    train("run", "train.micro_batch=1", "parallel.replicate=3", ranks=3)
    assert_close(dict(losses("run")), dict(losses(uninterrupted)))
    ours, expected = state("run"), state(uninterrupted)
    del ours["random.host"], expected["random.host"]
    assert_close(ours, expected, 1e-4)


@pytest.mark.slow
def test_experts_and_muon_go_on_across_pipelines():
    """Stages hold different tensors, and both ends the tied embedding."""
    model = [*MOE.split(), "optimizer=muon", "model.config.tie_word_embeddings=true"]
    pipeline = [*model, "parallel.pp=2", "parallel.ep=2", "train.micro_batch=1"]
    train("whole", *model)
    train("run", *model, "train.stop_at=4")
    train("run", *pipeline, "train.stop_at=8", ranks=4)
    train("run", *model, "parallel.cp=2", ranks=2)
    assert_close(dict(losses("run")), dict(losses("whole")), 1e-4)


def draw_by_rank(share):
    """Makes the step depend on each generator, as dropout does."""
    rank = int(os.environ["RANK"])
    share.target_count.add_(torch.rand(1 + rank).sum().item())
    if hasattr(torch, "neuron"):
        seed_and_offset = torch.neuron.get_rng_state().view(torch.int64) + 1 + rank
        torch.neuron.set_rng_state(seed_and_offset.view(torch.uint8))


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 2), ("neuron", 1)])
def test_going_on_is_exact_with_random_draws(device, ranks):
    faults = {(rank, n): draw_by_rank for rank in range(ranks) for n in range(1, 7)}
    options = {"ranks": ranks, "faults": faults, "standin": device == "neuron"}
    settings = [f"device={device}", "compile=false", "precision=fp32", "train.steps=6"]
    train("run", *settings, **options)
    expected = losses("run"), state("run")
    assert ("random.neuron" in expected[1]) == (device == "neuron")
    shutil.rmtree("run/checkpoints/step-6")
    assert "resuming after step 4" in train("run", *settings, **options)
    assert losses("run") == expected[0]
    assert_identical(state("run"), expected[1])


def test_damaged_checkpoints_are_named_and_set_aside(run, uninterrupted):
    flip_a_bit(run / "checkpoints/step-12/__0_0.distcp")
    (run / "checkpoints/step-8/.metadata").unlink()
    damaged = contents(run / "checkpoints/step-12")
    output = train(run)
    assert "step-12 is damaged" in output and "step-8 is damaged" in output
    assert "resuming after step 4" in output
    assert contents(run / "checkpoints/set-aside/step-12-damaged-1") == damaged
    assert losses(run) == losses(uninterrupted)
    assert_identical(state(run), state(uninterrupted))


def test_with_no_good_checkpoint_the_run_stops_and_changes_nothing(run, uninterrupted):
    for file in run.glob("checkpoints/*/__0_0.distcp"):
        flip_a_bit(file)
    before = contents(run / "checkpoints")
    assert "No checkpoint can be resumed" in train(run, ranks=2, code=2)
    assert contents(run / "checkpoints") == before
    assert status(run)["state"] == "mistake"

    shutil.rmtree(run / "checkpoints")
    assert "had a checkpoint of step 12" in train(run, code=2)
    assert losses(run) == losses(uninterrupted)


def test_pruning_spares_milestones_for_good():
    train("run", "checkpoint.keep=1", "checkpoint.keep_every=3", "train.stop_at=7")
    assert saved_steps("run") == [3, 6, 7]
    Path("run/checkpoints/.draft-of-a-killed-job").mkdir()
    train("run", "checkpoint.keep=2")
    assert saved_steps("run") == [3, 6, 8, 12]
    assert len(list(Path("run/checkpoints").iterdir())) == 4


def fill_the_disk(_share):
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def test_a_full_disk_on_one_rank_harms_no_checkpoint(run):
    before = contents(run / "checkpoints")
    longer = ["train.steps=5000", "checkpoint.every=14", "checkpoint.keep=1"]
    output = train(run, *longer, ranks=2, faults={(1, 1): fill_the_disk}, code=2)
    assert "There is no room left for run.dir" in output
    assert contents(run / "checkpoints") == before
    assert status(run)["state"] == "mistake" and status(run)["step"] <= 28


def test_skipping_goes_back_once_and_equals_never_having_trained_there(run):
    train("fresh", "train.skip=6-8")
    assert [step for step, _ in losses("fresh")] == [1, 2, 3, 4, 5, 9, 10, 11, 12]
    assert saved_steps("fresh") == [4, 9, 12]

    output = train(run, "train.skip=6-8", "train.stop_at=10")
    assert "step-8 was trained on step 6" in output and "resuming after step 4" in output
    assert (run / "checkpoints/set-aside/step-12-superseded-1").is_dir()
    assert "Keep those steps in train.skip" in train(run, code=2)
    assert "resuming after step 10" in train(run, "train.skip=6-8")
    assert losses(run) == losses("fresh")
    assert_identical(state(run), state("fresh"))


def test_a_run_extends_but_does_not_shrink(run):
    assert "already finished at step 12" in train(run)
    assert status(run)["resumed_from"] == status(run)["saved_step"] == 12
    output = train(run, "train.steps=20")
    assert "Extending the run from 12 to 20 steps" in output
    assert "at step 12 to 0.004 at the next" in output
    assert [step for step, _ in losses(run)] == list(range(1, 21))
    assert "train.steps was 20, and is now 16" in train(run, "train.steps=16", code=2)
    assert "steps: 20" in (run / "config.yaml").read_text()


def test_a_corpus_may_move_but_not_change():
    Path("a.txt").write_text("".join(f"line {n}\n" for n in range(3000)))
    text = ["data=text", "model.config.vocab_size=512", "eval.every=0"]
    train("run", *text, "data.path=a.txt", "train.stop_at=2")
    moved = Path("a.txt").rename("b.txt")
    assert "after step 2" in train("run", *text, "data.path=b.txt", "train.stop_at=4")
    moved.write_text("An edit.\n" + moved.read_text())
    assert "The data has changed" in train("run", *text, "data.path=b.txt", code=2)
    assert saved_steps("run") == [2, 4]
