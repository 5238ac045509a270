import pytest
import torch

from myelin.data.samples import IGNORE
from myelin.data.synthetic import RandomTokens
from myelin.parallel.layout import Layout
from myelin.parallel.mesh import Mesh
from myelin.trainer.loader import Loader


@pytest.mark.parametrize("pins_memory", [False, True])
@pytest.mark.parametrize(("seq_len", "steps"), [(4, 0), (4, 70), (2**15, 7)])
def test_each_step_gets_its_own_samples(seq_len, steps, pins_memory, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)  # which needs a GPU
    samples = RandomTokens(100, seq_len, seed=0, isolate_documents=True)
    batches = [range(5 * step, 5 * step + 5) for step in range(steps)]
    loader = Loader(Mesh(Layout(), torch.device("cpu")), 2, 3, pins_memory)
    for batch, share in zip(batches, loader.shares(samples, batches), strict=True):
        assert (share.target_count.item(), share.target_count.dtype) == (5 * seq_len, torch.float32)
        assert [len(part["inputs"]) for part in share.micro_batches] == [2, 2, 2]
        for name, expected in samples.read(batch).arrays.items():
            rows = torch.cat([part[name] for part in share.micro_batches])
            assert torch.equal(rows[:5], torch.from_numpy(expected))
        assert (share.micro_batches[-1]["targets"][-1] == IGNORE).all()
