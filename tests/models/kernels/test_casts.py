"""The Triton kernels against their references: on a GPU if there is one, else interpreted."""

import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from myelin.models.kernels.cast_check import examples, wrongly_made
from myelin.models.kernels.casts import reference_make_in_fp8

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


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

    def pack_pairs(low, high, limit):  # it cannot run assembly
        dtype = tl.float8e4nv if limit == 448 else tl.float8e5
        low, high = (tl.clamp(x, -limit, limit).to(dtype) for x in (low, high))
        low, high = (x.to(tl.uint8, bitcast=True).to(tl.uint16) for x in (low, high))
        return low | high << 8

    import_module("myelin.models.kernels.triton_casts").pack_pairs = pack_pairs


def compare(device):
    if device == "cpu":
        round_as_a_gpu_does()
    from myelin.models.kernels import casts, triton_casts, triton_sums

    logits = (30 * torch.randn(5, 9008, device=device)).bfloat16()
    for count in (9008, 9001, 7):
        wanted = casts.reference_log_sum(logits, count)
        torch.testing.assert_close(triton_sums.triton_log_sum(logits, count), wanted)

    assert wrongly_made(triton_casts.triton_make_in_fp8, device) == set()
    for making, parts, *_ in examples(device):
        if making != "join":
            wide = [part.float() if part.is_floating_point() else part for part in parts]
            wanted = casts.reference_make(making, wide)
            torch.testing.assert_close(triton_casts.triton_make(making, wide), wanted)
    if device == "cuda":  # the interpreter rounds bf16 wrongly too
        for making, parts, *_ in list(examples(device))[-3:]:
            wanted = casts.reference_make(making, parts)
            torch.testing.assert_close(triton_casts.triton_make(making, parts), wanted)


def test_the_check_finds_a_scrambled_transpose():
    def scrambling(making, *rest):
        small, transposed, largest = reference_make_in_fp8(making, *rest)
        return small, transposed.float().roll(int(making == "swiglu"), 1), largest

    assert wrongly_made(scrambling, "cpu") == {"swiglu"}


def test_the_kernels_match_their_references():
    """In a process of its own: Triton reads the variable when it is imported."""
    device, interpret = ("cuda", "0") if torch.cuda.device_count() else ("cpu", "1")
    environment = os.environ | {"TRITON_INTERPRET": interpret}
    subprocess.run([sys.executable, __file__, device], env=environment, check=True)


if __name__ == "__main__":
    compare(sys.argv[1])
