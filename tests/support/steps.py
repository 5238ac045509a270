"""Builds the trainer's real step on a small model, and reads whole tensors out of it."""

import numpy as np
import torch

from myelin.data.samples import IGNORE, text_batch
from myelin.data.synthetic import RandomTokens
from myelin.trainer.backends.choice import choose_backend
from myelin.trainer.loader import Loader
from myelin.trainer.settings.compose import compose
from myelin.trainer.setup import decide
from myelin.trainer.starting_weights import set_starting_weights
from myelin.trainer.step import TrainStep
from myelin.trainer.world import World

# Neither the vocabulary nor the batch is divisible by any number of ranks that the tests use.
SMALL = [
    "optimizer=adamw",
    "data=synthetic",
    "data.seq_len=16",
    "train.global_batch=7",
    "model.config.vocab_size=67",
    "model.config.hidden_size=32",
    "model.config.intermediate_size=40",
    "model.config.num_hidden_layers=3",
    "model.config.num_attention_heads=8",
    "model.config.num_key_value_heads=4",
    "model.config.initializer_range=0.2",
]
MOE = (
    "model.config.model_type=qwen3_moe model.config.num_experts=6 "
    "model.config.num_experts_per_tok=2 model.config.moe_intermediate_size=16 "
    "model.config.norm_topk_prob=true model.config.router_aux_loss_coef=0.1"
)


class UnevenTargets(RandomTokens):
    """Each sample has its own share of ignored targets, so a mean of means would be wrong."""

    def read(self, indices):
        arrays = super().read(indices).arrays
        for row, index in enumerate(indices):
            arrays["targets"][row, : (5 * index) % self.seq_len] = IGNORE
        return text_batch(**arrays)


class Rig:
    """One rank's backend. `build` makes any number of steps, on any layouts, in one launch."""

    def __init__(self, device="cpu", compile_backend="aot_eager"):
        self.backend, self.world = choose_backend(device), World.from_environment()
        if device == "cpu":
            self.backend.compile_backend = compile_backend
        self.device = self.backend.start(self.world)

    def build(self, overrides):
        torch.compiler.reset()
        # A block compiles once to train and once to evaluate, however many blocks there are.
        torch._dynamo.config.recompile_limit = 2
        return Trial(self, compose([*SMALL, "precision=fp32", "compile=false", *overrides]))


class Trial:
    def __init__(self, rig, config):
        self.config, self.world = config, rig.world
        self.setup = setup = decide(config, rig.backend, rig.world, None)
        if rig.backend.name == "cuda":
            rig.backend.prepare(setup, config.data.isolate_documents, rig.world, rig.device)
        mesh = setup.mesh(rig.device)
        self.step = TrainStep(setup, config.optimizer, rig.backend, mesh)
        set_starting_weights(config.model, config.seed, self.step.model, resumed=False)
        self.loader = Loader(mesh, setup.micro_batch, setup.accumulation, False)
        data = config.data
        self.samples = UnevenTargets(
            setup.model.vocab_size, data.seq_len, 0, data.isolate_documents
        )

    def share(self, step):
        batch = self.config.train.global_batch
        (share,) = self.loader.shares(self.samples, [range((step - 1) * batch, step * batch)])
        return share

    def train(self, step, lr=1e-2):
        """The loss, the gradient norm, and each whole gradient as the optimizer received it."""
        seen, optimizer = {}, self.step.optimizer
        update = optimizer.step

        def spy(gradients, *rest):
            shards = self.step.model.trainable
            seen.update(self.whole({n: shards[n].holding(g) for n, g in gradients.items()}))
            update(gradients, *rest)

        optimizer.step = spy
        loss, norm = self.step(self.share(step), lr).tolist()
        optimizer.step = update
        return loss, norm, seen

    def weights(self):
        return self.whole(self.step.model.weights)

    def whole(self, shards):
        """Puts the ranks' pieces together. Copies must agree, and no element may be missing."""
        own = {
            n: (s.shape, s.region, s.local.float().cpu().numpy().copy()) for n, s in shards.items()
        }
        tensors = {}
        for pieces in self.world.gather(own):
            for name, (shape, region, piece) in pieces.items():
                target = tensors.setdefault(name, np.full(shape, np.nan, np.float32))[
                    (*region, ...)
                ]
                filled = ~np.isnan(target)
                assert np.array_equal(target[filled], piece[filled]), f"copies of {name} differ"
                target[...] = piece
        assert not any(np.isnan(tensor).any() for tensor in tensors.values())
        return tensors


def observe(layouts, device="cpu", compile_backend="aot_eager"):
    """For each string of overrides: initial weights, two steps with an evaluation between."""
    rig, observed = Rig(device, compile_backend), {}
    for overrides in layouts:
        print(overrides, flush=True)
        trial = rig.build(overrides.split())
        initial, first = trial.weights(), trial.train(1)
        held_out = trial.step.evaluate(trial.share(9)).tolist()
        observed[overrides] = {
            "initial": initial,
            "steps": [first, trial.train(2)],
            "held_out": held_out,
            "final": trial.weights(),
        }
    return observed


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def assert_close(actual, expected, tolerance=1e-5):
    """Per tensor, relative."""
    assert actual.keys() == expected.keys()
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    assert {name: error for name, error in errors.items() if not error < tolerance} == {}


def assert_same_run(actual, expected, tolerance=1e-5):
    assert actual["initial"].keys() == expected["initial"].keys()
    for name, weight in expected["initial"].items():
        assert np.array_equal(actual["initial"][name], weight), name
    for (*scalars, gradients), (*wanted, wanted_gradients) in zip(
        actual["steps"], expected["steps"], strict=True
    ):
        assert_close(gradients, wanted_gradients, tolerance)
        np.testing.assert_allclose(scalars, wanted, rtol=tolerance)
    np.testing.assert_allclose(actual["held_out"], expected["held_out"], rtol=tolerance)
    assert_close(actual["final"], expected["final"], tolerance)
