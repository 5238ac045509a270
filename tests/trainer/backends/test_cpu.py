import pytest
import torch

from myelin.trainer.backends.cpu import Cpu
from myelin.trainer.world import World
from tests.support.ranks import run_ranks


def worst_matmul_error():
    Cpu().start(World())
    torch.manual_seed(0)
    errors = []
    for rows, inner, columns in [(1, 512, 512), (16, 1024, 1024), (700, 96, 333), (40, 3000, 50)]:
        a, b = torch.randn(2, rows, inner), torch.randn(2, columns, inner)
        exact = a.double() @ b.double().mT
        for product in (a @ b.mT, torch.stack([x @ y.T for x, y in zip(a, b, strict=True)])):
            errors.append(float((product - exact).norm() / exact.norm()))
    return max(errors)


def test_fp32_matmuls_keep_fp32_precision():
    assert run_ranks(1, worst_matmul_error)[0] < 2e-6  # inputs rounded to bf16 would give 2e-3


def precision_where_inputs_are_rounded():
    exact = torch.Tensor.__matmul__
    torch.Tensor.__matmul__ = lambda a, b: exact(a.bfloat16().float(), b)
    Cpu().start(World())
    return torch.get_float32_matmul_precision()


def test_a_cpu_that_would_round_is_not_allowed_to():
    assert run_ranks(1, precision_where_inputs_are_rounded) == ["highest"]


def test_the_norm_of_a_large_gradient_is_exact():
    torch.manual_seed(0)
    tensors = [torch.randn(16384, 256), torch.randn(7), torch.randn(())]
    exact = [float(tensor.double().norm()) for tensor in tensors]
    assert [float(norm) for norm in Cpu.norms(tensors)] == pytest.approx(exact, rel=2e-6)
