"""The kernels that a backend hands to a model."""

from dataclasses import dataclass

import torch

from .attention import AttentionKernel, reference_attention


@dataclass(frozen=True)
class Kernels:
    attention: AttentionKernel = reference_attention
    logits_per_chunk: int = 2**24  # the most that the loss holds at once
    chunk_grows_with_head: bool = False  # up to its size, since each chunk reads it three times
    has_grouped_matmul: bool = False  # torch's kernel for a mixture's experts
    has_in_place: bool = False  # forms of the norms, RoPE and SwiGLU, for eager steps in fp32

    def chunk_size(self, head_size: int) -> int:
        return max(self.logits_per_chunk, head_size * self.chunk_grows_with_head)

    def works_in_place(self, dtype: torch.dtype) -> bool:
        """A compiler fuses the plain forms instead, and they keep bf16's sums in fp32."""
        return self.has_in_place and dtype == torch.float32 and not torch.compiler.is_compiling()
