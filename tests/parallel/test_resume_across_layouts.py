"""One run passes through every kind of layout, each resuming from the one before."""

import numpy as np
import pytest

from tests.support import runs
from tests.support.steps import MOE, assert_close

DENSE = [
    (4, "parallel.cp=2"),
    (4, "parallel.pp=2 parallel.tp=2"),
    (3, "parallel.traced=true compile=true"),
    (4, "parallel.cp=2 parallel.tp=2"),
    (4, "parallel.pp=2"),
    (2, "parallel.pp=2 parallel.stages_per_rank=2"),
    (8, "parallel.pp=2 parallel.tp=2"),
    (1, ""),
]
SPARSE = [(4, "parallel.ep=2"), (4, "parallel.ep=2 parallel.tp=2"), (2, "parallel.pp=2"), (1, "")]


def train_without_inductor(folder, *overrides, **options):
    return runs.train(folder, *overrides, env={"TORCHDYNAMO_DISABLE": 1}, **options)


@pytest.mark.parametrize(
    ("model", "layouts"),
    [("model.config.tie_word_embeddings=true", DENSE), (f"optimizer=muon {MOE}", SPARSE)],
    ids=["dense", "sparse"],
)
def test_losses_and_weights_are_those_of_one_process(model, layouts):
    settings = [*model.split(), f"train.steps={len(layouts)}", "optimizer.lr=1e-3"]
    runs.train("alone", *settings)
    for step, (ranks, layout) in enumerate(layouts, 1):
        overrides = [*settings, *layout.split(), f"train.stop_at={step}"]
        train_without_inductor("moving", *overrides, ranks=ranks)
    np.testing.assert_allclose(runs.losses("moving"), runs.losses("alone"), rtol=1e-5)
    moved, alone = runs.state("moving"), runs.state("alone")
    del moved["random.host"], alone["random.host"]  # belongs to a rank, so is not carried over
    assert_close(moved, alone, 1e-4)
