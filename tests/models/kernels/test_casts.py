"""The Triton kernel against its reference: on a GPU if there is one, else interpreted."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def examples(device, rows=80, width=144):
    """No tile divides these sizes."""
    torch.manual_seed(0)

    def draw(*shape, dtype=torch.bfloat16):
        return (2 * torch.randn(shape, device=device)).to(dtype)

    logits = draw(rows, width)
    log_sum = logits.float().logsumexp(1, keepdim=True)
    column = torch.randint(width, (rows, 1), dtype=torch.int32, device=device)
    log_sum[3], column[3] = torch.inf, -100
    yield "join", [draw(rows, width)], 2**-7, E4M3, True, True  # some values are out of range
    yield "join", [draw(rows, width), draw(16, width)], 2**-5, E4M3, True, False
    yield "join", [draw(16, width, dtype=torch.float32)] * 3, 2**-5, E4M3, False, True
    yield "swiglu", [draw(rows, 2 * width)], 2**-3, E4M3, True, True
    yield "swiglu_gradient", [draw(rows, 2 * width), draw(rows, width)], 2**-9, E5M2, True, True
    yield "softmax_gradient", [logits, log_sum, column], 2**-14, E5M2, True, True


def round_as_a_gpu_does():
    """The interpreter loses the carry when it rounds up to a power of two."""
    import triton.language as tl
    from triton.runtime import interpreter

    own, formats = interpreter._convert_float, {tl.float8e4nv: E4M3, tl.float8e5: E5M2}

    def convert(values, source, target, mode):
        if target not in formats:
            return own(values, source, target, mode)
        return torch.from_numpy(values.copy()).to(formats[target]).view(torch.uint8).numpy()

    interpreter._convert_float = convert


def compare(device):
    if device == "cpu":
        round_as_a_gpu_does()
    from myelin.models.kernels.casts import reference_cast
    from myelin.models.kernels.triton_casts import triton_cast

    for making, parts, unit, *rest in examples(device):
        arguments = making, parts, torch.tensor(unit, device=device), *rest
        (*ours, largest), (*wanted, most) = triton_cast(*arguments), reference_cast(*arguments)
        torch.testing.assert_close(largest, most)
        for actual, expected in zip(ours, wanted, strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            # The bytes of neighbouring values differ by one.
            steps = (actual.view(torch.uint8).int() - expected.view(torch.uint8).int()).abs()
            steps[(actual.float() == 0) & (expected.float() == 0)] = 0
            assert (steps <= 1).all() and (steps > 0).sum() <= 0.01 * steps.numel(), making


def test_the_kernel_matches_the_reference():
    """In a process of its own: Triton reads the variable when it is imported."""
    device, interpret = ("cuda", "0") if torch.cuda.device_count() else ("cpu", "1")
    environment = os.environ | {"TRITON_INTERPRET": interpret}
    subprocess.run([sys.executable, __file__, device], env=environment, check=True)


if __name__ == "__main__":
    compare(sys.argv[1])
