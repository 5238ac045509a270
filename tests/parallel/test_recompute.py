import pytest
import torch

from tests.support.ranks import run_ranks
from tests.support.steps import Rig

TOKENS, WIDTH = 1024, 64


def saved_by_mode(precision):
    """The bytes for each token and feature that a compiled block saves."""
    rig, sizes = Rig("cpu", "aot_eager_decomp_partition"), []
    shape = f"num_hidden_layers=1 hidden_size={WIDTH} intermediate_size=256".split()
    words = [f"model.config.{word}" for word in shape] + ["compile=true", "train.global_batch=64"]
    for mode in ("none", "selective", "full"):
        trial, saved = rig.build([*words, f"precision={precision}", f"train.recompute={mode}"]), {}

        def pack(tensor, saved=saved):
            if TOKENS in tensor.shape or tensor.dim() == 4:
                saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            trial.step(trial.share(1), 1e-3)
        sizes.append(sum(saved.values()) / TOKENS / WIDTH)
    return sizes


@pytest.mark.parametrize("precision", ["fp32", "fp8"])
def test_compiled_recomputation_frees_activations(precision):
    none, selective, full = run_ranks(1, saved_by_mode, precision)[0]
    assert full < 0.7 * selective and selective < 0.6 * none
