"""The kernels that a backend hands to a model."""

from dataclasses import dataclass

from .attention import AttentionKernel, reference_attention


@dataclass(frozen=True)
class Kernels:
    attention: AttentionKernel = reference_attention
    logits_per_chunk: int = 2**24  # the loss never holds more logits than this
    has_grouped_matmul: bool = False  # torch's kernel for a mixture's experts
