"""The kernels that a backend hands to a model."""

import math
from dataclasses import dataclass

import torch

from .attention import AttentionKernel, reference_attention

_SMALL_CHUNK = 2**23


@dataclass(frozen=True)
class Kernels:
    attention: AttentionKernel = reference_attention
    logits_per_chunk: int = 2**24  # the most that the loss holds at once
    chunk_follows_head: bool = False  # fewer for a small head, which is quick to read again
    has_grouped_matmul: bool = False  # torch's kernel for a mixture's experts
    has_in_place: bool = False  # forms of the norms, RoPE and SwiGLU, for eager steps in fp32

    def chunk_size(self, head_size: int) -> int:
        wanted = max(head_size, _SMALL_CHUNK) if self.chunk_follows_head else math.inf
        return int(min(self.logits_per_chunk, wanted))

    def works_in_place(self, dtype: torch.dtype) -> bool:
        """A compiler fuses the plain forms instead, and they keep bf16's sums in fp32."""
        return self.has_in_place and dtype == torch.float32 and not torch.compiler.is_compiling()
