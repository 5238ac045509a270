import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from myelin.models.kernels.attention import reference_attention
from myelin.models.kernels.flex import block_mask, document_attention


def random_starts(seed, length):
    torch.manual_seed(seed)
    is_first = torch.rand(2, length) < 0.004
    return (is_first * torch.arange(length)).cummax(1).values.int()


def blocks(counts, indices):
    rows = zip(counts.flatten().tolist(), indices.flatten(0, -2).tolist(), strict=True)
    return [sorted(row[:count]) for count, row in rows]


@pytest.mark.parametrize("seed", range(4))
def test_block_mask_is_the_one_that_torch_finds_by_testing_every_pair(seed):
    ours = block_mask(random_starts(seed, 1024))
    theirs = create_block_mask(ours.mask_mod, 2, None, 1024, 1024, device="cpu")
    for kind in ("kv", "full_kv", "q", "full_q"):
        names = f"{kind}_num_blocks", f"{kind}_indices"
        listed = [blocks(*(getattr(mask, name) for name in names)) for mask in (ours, theirs)]
        assert listed[0] == listed[1]


def test_compiled_output_matches_the_reference():
    """Forward only: FlexAttention has no backward pass on CPU."""
    starts = random_starts(0, 384)
    query, key, value = (torch.randn(2, heads, 384, 16) for heads in (4, 2, 2))
    compiled = torch.compile(document_attention, backend="aot_eager", fullgraph=True)
    expected = reference_attention(query, key, value, starts)
    torch.testing.assert_close(compiled(query, key, value, starts), expected)
