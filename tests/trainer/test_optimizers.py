import numpy as np
import pytest
import torch

from myelin.trainer.optim.config import ScheduleConfig
from myelin.trainer.optim.schedule import lr_factor
from tests.support.ranks import run_ranks
from tests.support.steps import MOE, Rig, assert_close, relative_error

LR = 0.01


def train(overrides, device="cpu"):
    """Initial weights, each step's gradients as clipped, and final weights."""
    rig = Rig(device)
    runs = []
    for words in overrides:
        trial = rig.build(words.split())
        initial, clipped = trial.weights(), []
        for step in (1, 2, 3):
            _, norm, gradients = trial.train(step, LR)
            total = np.sqrt(sum(np.square(grad).sum() for grad in gradients.values()))
            clipped.append({n: g / total * min(norm, 1.0) for n, g in gradients.items()})
        runs.append((initial, clipped, trial.weights()))
    return runs


def changes(run):
    initial, _, final = run
    return {name: final[name] - initial[name] for name in initial}


def changes_by_torch(run, make_optimizers):
    initial, clipped, _ = run
    weights = {name: torch.nn.Parameter(torch.tensor(w)) for name, w in initial.items()}
    optimizers = make_optimizers(weights)
    for gradients in clipped:
        for name, weight in weights.items():
            weight.grad = torch.tensor(gradients[name])
        for optimizer in optimizers:
            optimizer.step()
    return {name: weight.detach().numpy() - initial[name] for name, weight in weights.items()}


def decay_groups(weights):
    return [{"params": w, "weight_decay": 0.1 * (w.dim() > 1)} for w in weights]


def adamw(weights):
    return [torch.optim.AdamW(decay_groups(weights.values()), LR, betas=(0.9, 0.95))]


def sgd(weights):
    return [torch.optim.SGD(decay_groups(weights.values()), LR)]


def muon(weights):
    matrices = {n: w for n, w in weights.items() if "layers" in n and w.dim() == 2}
    rest = {name: w for name, w in weights.items() if name not in matrices}
    return [torch.optim.Muon(matrices.values(), LR, adjust_lr_fn="match_rms_adamw"), *adamw(rest)]


@pytest.mark.parametrize("device", ["cpu", "neuron"])
def test_updates_match_torch_optim(device):
    # A change is a small difference of fp32 weights; torch's Muon also iterates in bf16.
    peers = {"adamw": (adamw, 1e-3), "sgd": (sgd, 1e-3), "muon": (muon, 5e-2)}
    overrides = [f"optimizer={name}" for name in peers]
    (runs,) = run_ranks(1, train, overrides, device, standin=device == "neuron")
    for run, (make, tolerance) in zip(runs, peers.values(), strict=True):
        assert_close(changes(run), changes_by_torch(run, make), tolerance)


def muon_updates(overrides):
    """Muon's change to zero weights, from gradients that are exactly the same on every layout."""
    rig, results = Rig(), []
    for words in overrides:
        trial = rig.build(["optimizer=muon", *words.split()])
        weights, one = trial.step.model.trainable, torch.ones(())
        for weight in weights.values():
            weight.local.zero_()
        for step in (1, 2):
            gradients = {}
            for name, weight in weights.items():
                whole = np.random.default_rng([step, *name.encode()]).normal(size=weight.shape)
                gradients[name] = torch.tensor(whole[weight.region], dtype=torch.float32)
            trial.step.optimizer.step(gradients, LR, one, 0 * one)
        results.append(trial.weights())
    return results


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (3, ["parallel.shard=3", "parallel.replicate=3", "parallel.traced=true compile=true"]),
        (4, ["parallel.tp=2", "parallel.replicate=2 parallel.cp=2", "parallel.pp=2 parallel.tp=2"]),
        (4, [f"{MOE} parallel.ep=2", f"{MOE} parallel.ep=2 parallel.tp=2"]),
    ],
)
def test_muon_is_the_same_on_every_layout(ranks, layouts):
    (expected,) = run_ranks(1, muon_updates, [MOE if MOE in layouts[0] else ""])[0]
    for updates in run_ranks(ranks, muon_updates, layouts)[0]:
        assert_close(updates, expected)


def state_around_a_bad_step(name, device):
    trial = Rig(device).build([f"optimizer={name}", *MOE.split()])
    trial.train(1)
    before = trial.whole(trial.step.state())
    forward_backward = trial.step.model.forward_backward

    def poisoned(micro_batches):
        loss = forward_backward(micro_batches)
        if trial.world.is_main:
            weight = trial.step.model.trainable["model.layers.1.self_attn.o_proj.weight"]
            weight.holding(weight.tensor.grad).local.fill_(float("nan"))
        return loss

    trial.step.model.forward_backward = poisoned
    trial.step(trial.share(2), LR)
    return before, trial.whole(trial.step.state())


@pytest.mark.parametrize(("name", "device"), [("sgd", "cpu"), ("muon", "cpu"), ("muon", "neuron")])
def test_a_non_finite_gradient_on_one_rank_changes_nothing_on_any(name, device):
    before, after = run_ranks(2, state_around_a_bad_step, name, device, standin=device != "cpu")[1]
    assert before["optimizer.updates"] == 1
    for key, tensor in before.items():
        assert np.array_equal(after[key], tensor), key


def bf16_gradients(layouts):
    rig = Rig()
    trials = [rig.build(["precision=bf16", *layout.split()]) for layout in layouts]
    for trial in trials:
        assert {shard.local.dtype for shard in trial.step.state().values()} == {torch.float32}
    return [trial.train(1)[2] for trial in trials]


def test_bf16_computes_in_bf16_and_keeps_fp32_state():
    exact, single = run_ranks(1, bf16_gradients, ["precision=fp32", ""])[0]
    layouts = ["parallel.shard=2", "parallel.tp=2", "parallel.pp=2", "parallel.cp=2"]
    layouts.append("parallel.tp=2 compile=true train.recompute=full")
    for gradients in [single, *run_ranks(2, bf16_gradients, layouts)[0]]:
        errors = [relative_error(gradients[name], exact[name]) for name in exact]
        assert min(errors) > 1e-4
        assert max(errors) < 0.1


def test_schedules():
    def factors(**settings):
        return [lr_factor(ScheduleConfig(warmup=4, **settings), k, 104) for k in range(1, 105)]

    cosine, wsd = factors(name="cosine"), factors(name="wsd", decay=10 / 104, floor=0)
    assert cosine[:5] == wsd[:5] == [0.25, 0.5, 0.75, 1, 1]
    assert cosine[54] == pytest.approx(0.55)
    assert cosine[-1] == pytest.approx(0.1, abs=1e-3)
    assert wsd[-11:] == pytest.approx([1, 1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1])
    assert lr_factor(ScheduleConfig(warmup=2000), 10, 100) == 1  # a short run still peaks
