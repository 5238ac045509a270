import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from myelin.models.kernels.attention import reference_attention
from myelin.models.kernels.banded import banded_attention


@pytest.mark.parametrize("isolated", [False, True])
@pytest.mark.parametrize(
    ("length", "heads", "key_heads"), [(1, 2, 2), (64, 4, 1), (150, 6, 2), (700, 4, 2)]
)
def test_output_and_gradients_match_torch(length, heads, key_heads, isolated):
    torch.manual_seed(0)
    inputs = [torch.randn(3, length, n, 8).transpose(1, 2) for n in (heads, key_heads, key_heads)]
    inputs = [x.requires_grad_() for x in inputs]
    begins = torch.arange(length) * (torch.rand(3, length) < 0.03)
    starts = begins.cummax(1).values.int() if isolated else None
    upstream = torch.randn(3, heads, length, 8)

    def run(kernel):
        output = kernel(*inputs, starts)
        return output, *torch.autograd.grad(output, inputs, upstream)

    torch.testing.assert_close(run(banded_attention), run(reference_attention))


def test_a_long_sequence_skips_other_documents_and_keeps_no_probabilities():
    query = torch.randn(1, 2, 2048, 8, requires_grad=True)
    starts = (torch.arange(2048) // 256 * 256).int()[None]
    with FlopCounterMode(display=False) as counter:
        mixed = banded_attention(query, query, query, starts)
    assert counter.get_total_flops() < 0.1 * 4 * 2048 * query.numel()
    saved = mixed.grad_fn.next_functions[0][0].saved_tensors
    assert sum(tensor.numel() for tensor in saved if tensor is not None) < 4 * query.numel()
