import pytest
import torch
from torch.nn.functional import cross_entropy

from myelin.models.loss import ChunkLoss, Head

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
    ours = head(hidden, targets, weight)
    theirs = cross_entropy(hidden @ weight.T, targets, reduction="sum")
    torch.testing.assert_close(ours, theirs)
    for actual, expected in zip(
        *(torch.autograd.grad(loss, (hidden, weight)) for loss in (ours, theirs)), strict=True
    ):
        assert (actual - expected).norm() < 1e-5 * expected.norm()


@torch.no_grad()
def test_shares_of_the_vocabulary_add_up_to_the_whole():
    hidden, weight, targets = example(1)
    losses, grads = [], []
    for first in (0, 20):
        share = ChunkLoss()
        share.first_id = first
        share.merge = lambda _: (hidden @ weight.T).logsumexp(1, keepdim=True)
        loss, grad = share(hidden, weight[first : first + 20], targets, True)
        losses.append(loss)
        grads.append(grad)
    whole = ChunkLoss()(hidden, weight, targets, True)
    torch.testing.assert_close((sum(losses), torch.cat(grads, 1)), whole)
