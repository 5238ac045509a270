from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cross_entropy

from myelin.models.loss import ChunkLoss, Head
from myelin.models.matmul import INPUT, PLAIN, WEIGHT

VOCABULARY = 37


def example(scale):
    torch.manual_seed(0)
    hidden, weight = scale * torch.randn(23, 8), torch.randn(VOCABULARY, 8)
    targets = torch.randint(VOCABULARY, (23,)).index_fill(0, torch.tensor([0, 9, 10]), -100)
    return hidden.requires_grad_(), weight.requires_grad_(), targets


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("scale", [1, 100])  # at 100, most probabilities underflow to 0
def test_loss_and_gradients_match_torch(scale, compiled):
    hidden, weight, targets = example(scale)
    head = Head(8, VOCABULARY, tied=True, logits_per_chunk=12 * VOCABULARY)
    if compiled:
        head.chunk_loss.compile(backend="aot_eager", fullgraph=True)
    ours = head(hidden, targets, SimpleNamespace(weight=weight))
    theirs = cross_entropy(hidden @ weight.T, targets, reduction="sum")
    torch.testing.assert_close(ours, theirs)
    for actual, expected in zip(
        *(torch.autograd.grad(loss / 3, (hidden, weight)) for loss in (ours, theirs)), strict=True
    ):
        assert (actual - expected).norm() < 1e-5 * expected.norm()


@torch.no_grad()
@pytest.mark.parametrize("is_fused", [False, True])
def test_shares_of_the_vocabulary_add_up_to_the_whole(is_fused):
    hidden, weight, targets = example(1)

    def run(first, count):
        share = ChunkLoss(count)
        share.first_id, share.is_fused = first, is_fused
        share.merge = lambda _: (hidden @ weight.T).logsumexp(1, keepdim=True)
        rows = PLAIN.cast([weight[first : first + count]], WEIGHT)
        loss, grad = share(PLAIN.cast([hidden], INPUT), rows, targets, PLAIN)
        return loss, grad.rows

    losses, grads = zip(run(0, 20), run(20, 17), strict=True)
    torch.testing.assert_close((sum(losses), torch.cat(grads, 1)), run(0, VOCABULARY))
