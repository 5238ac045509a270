"""Every family against transformers: after import, in its gradients, and after export."""

from itertools import product

import pytest
import torch
from torch.nn.functional import cross_entropy

from myelin.models import build
from myelin.models.decoder import Decoder
from myelin.models.formats.pretrained import to_disk
from myelin.models.rope import RotaryTables
from myelin.models.shape import read_shape
from myelin.trainer.backends.cpu import Cpu
from tests.support.published import (
    GENERAL,
    LENGTH,
    NATIVE,
    SIZES,
    command,
    load,
    logits_of,
    publish,
    reload,
    tokens,
    train,
)
from tests.support.steps import assert_close


def gradients_on_disk(theirs):
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(theirs, {n: p.grad for n, p in theirs.named_parameters()})


@pytest.mark.parametrize(
    ("name", "kernels"),
    [*product(NATIVE | GENERAL, ["plain"]), *product(NATIVE, ["cpu"])],
)
def test_import_matches_transformers(name, kernels, tmp_path, monkeypatch):
    if kernels == "cpu":
        monkeypatch.setattr(build, "Kernels", lambda: Cpu.kernels)
    theirs, ours, ids = publish(name, tmp_path), load(tmp_path).requires_grad_(), tokens()
    assert isinstance(ours, Decoder) == (name in NATIVE)
    assert kernels == "plain" or ours.model.norm.kernels.has_in_place
    expected = theirs(ids).logits
    assert expected.abs().max() > 2
    assert (logits_of(ours, ids) - expected).abs().max() < 1e-4

    targets = ids.roll(-1, 1)
    cross_entropy(expected.flatten(0, 1), targets.flatten(), reduction="sum").backward()
    ours(ids.int(), targets.int()).backward()
    gradients = to_disk(ours, {n: p.grad for n, p in ours.named_parameters()})
    assert_close(gradients, gradients_on_disk(theirs), 1e-4)


@pytest.mark.parametrize("name", NATIVE | GENERAL)
def test_packed_documents_match_transformers_on_each_alone(name, tmp_path):
    theirs, ours, ids = publish(name, tmp_path), load(tmp_path), tokens(1)
    starts = torch.tensor([[0] * 30 + [30] * (LENGTH - 30)], dtype=torch.int32)
    targets = ids.roll(-1, 1)
    alone = torch.cat([theirs(part).logits for part in ids.split(30, 1)], 1)
    expected = cross_entropy(alone[0], targets[0], reduction="sum")
    assert ours(ids, targets, starts).item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    "name", [*NATIVE, *(pytest.param(name, marks=pytest.mark.slow) for name in GENERAL)]
)
def test_export_after_training_matches_transformers(name):
    before, ids = publish(name, "base"), tokens()
    train("run", "model.pretrained=base")
    assert command("export", "run", "out") == 0
    after = reload("out")(ids).logits
    assert (logits_of(load("run"), ids) - after).abs().max() < 1e-4
    assert (before(ids).logits - after).abs().max() > 0.1
    # The first config over the new weights: the written one cannot have changed its meaning.
    assert (reload("out", config=before.config)(ids).logits - after).abs().max() < 1e-4


@pytest.mark.parametrize(
    "scaling",
    [
        {"factor": 20.0, "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0},  # AFM-4.5B's
        {"factor": 4.0, "truncate": False},
        {"factor": 4.0, "attention_factor": 1.5},
        {"factor": 40.0, "mscale": 1.0, "mscale_all_dim": 0.7},
    ],
)
def test_yarn_at_a_real_size(scaling):
    from transformers import ArceeConfig
    from transformers.models.arcee.modeling_arcee import ArceeRotaryEmbedding

    rope = {"type": "yarn", "original_max_position_embeddings": 4096, **scaling}
    fields = SIZES | {"model_type": "arcee", "head_dim": 128, "rope_scaling": rope}
    ours = RotaryTables(read_shape(fields).rope, 128, 5000)
    cos, sin = ArceeRotaryEmbedding(ArceeConfig(**fields))(torch.zeros(1), torch.arange(5000)[None])
    # At position 5000, fp32 resolves an angle to 5e-4.
    torch.testing.assert_close(ours.cos[:, 0], cos[0, :, :64], atol=1e-3, rtol=0)
    torch.testing.assert_close(ours.sin[:, 0], sin[0, :, :64], atol=1e-3, rtol=0)
