"""On a CPU, a traced graph stands in for a CUDA graph.

Both fix every Python value and every tensor's address at the moment of recording.
"""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.ranks import run_ranks
from tests.support.steps import MOE, Rig, assert_close


def record_by_tracing(step):
    outputs = []
    graph = make_fx(lambda: outputs.append(step()) or outputs[0], _allow_non_fake_inputs=True)()
    graph = torch.no_grad()(graph)  # a replay is kernels alone, with no autograd
    replays = iter([lambda: None])  # tracing has already run the first one
    return lambda: next(replays, lambda: outputs[0].copy_(graph()))(), outputs[0]


def train(overrides):
    rig = Rig()
    rig.backend.options, rig.backend.record = ("replay=true",), record_by_tracing
    runs = []
    for replay in ("false", "true"):
        trial = rig.build([*overrides.split(), "train.micro_batch=4", f"replay={replay}"])
        results = [trial.step(trial.share(step), 1e-3 * step) for step in range(1, 7)]
        runs.append(([result.tolist() for result in results], trial.weights()))
    return runs


@pytest.mark.parametrize("overrides", ["optimizer=sgd", f"optimizer=muon {MOE}"])
def test_replayed_steps_follow_the_batch_and_the_rate(overrides):
    (live, live_weights), (replayed, weights) = run_ranks(1, train, overrides)[0]
    np.testing.assert_allclose(replayed, live, rtol=1e-5)
    assert_close(weights, live_weights)
