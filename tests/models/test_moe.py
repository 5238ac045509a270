import pytest
import torch
from torch.nn.functional import silu

from myelin.models.kernels.choice import Kernels
from myelin.models.moe import Experts, Moe
from myelin.models.shape import read_shape
from tests.support.steps import assert_close

FIELDS = {
    "model_type": "qwen3_moe",
    "vocab_size": 32,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0.5,
}


def randomized(module):
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return module


def gradients(output, tensors):
    return dict(enumerate([output.detach(), *torch.autograd.grad(output.square().sum(), tensors)]))


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_no_token_is_dropped_however_skewed_the_routing(native, seed):
    torch.manual_seed(seed)
    count, active, tokens = 8, 1 + seed % 3, int(torch.randint(1, 200, ()))
    experts = randomized(Experts(4, 16, 8, Kernels(has_grouped_matmul=native)))
    experts.count, experts.first = count, 4 * (seed % 2)  # it holds half of them
    favourites = 10.0 * (seed > 1) * (torch.arange(count) // 4 == seed % 2) * torch.arange(1, 9)
    chosen = (torch.randn(tokens, count) + favourites).topk(active).indices.int()
    x, scores = (
        torch.randn(tokens, 16).requires_grad_(),
        torch.rand(tokens, active).requires_grad_(),
    )

    expected = 0
    for held, (gate, up, down) in enumerate(zip(*experts.parameters(), strict=True)):
        weight = (scores * (chosen == experts.first + held)).sum(1, keepdim=True)
        expected = expected + weight * ((silu(x @ gate.T) * (x @ up.T)) @ down.T)
    tensors = [x, scores, *experts.parameters()]
    assert_close(gradients(experts(x, chosen, scores), tensors), gradients(expected, tensors))


def test_balancing_is_transformers_loss_over_the_tokens_that_matter():
    from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

    torch.manual_seed(0)
    moe, x, real = randomized(Moe(read_shape(FIELDS), Kernels())), torch.randn(50, 16), 40
    moe.tally.requires_grad_()
    (plain,) = torch.autograd.grad(
        moe(x)[:real].sum(), moe.gate.weight
    )  # an even load adds nothing
    moe(x)[:real].sum().backward()
    assert moe.tally.grad.sum() == 2 * real
    moe.load.copy_(moe.tally.grad / moe.tally.grad.sum())
    (balanced,) = torch.autograd.grad(moe(x)[:real].sum(), moe.gate.weight)

    mean_loss = 0.5 * load_balancing_loss_func((moe.gate(x[:real]),), 6, 2)
    (expected,) = torch.autograd.grad(real * mean_loss, moe.gate.weight)
    assert_close({"router": balanced}, {"router": plain + expected})
    assert expected.norm() > 0.05 * plain.norm()
