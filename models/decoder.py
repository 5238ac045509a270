"""The decoder-only language model. Its parameters carry their Hugging Face names."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .base import Activations, Model, Normal
from .kernels.choice import Kernels
from .layers import Block
from .loss import Head
from .rope import RotaryTables
from .shape import Shape


class Trunk(nn.Module):
    """Token ids [batch, sequence] to final hidden states [tokens, width]."""

    tp_plan = {"embed_tokens": "embedding"}

    def __init__(self, shape: Shape, seq_len: int, kernels: Kernels) -> None:
        super().__init__()
        table = torch.empty(shape.vocab_size, shape.width)  # skips torch's own initialisation
        self.embed_tokens = nn.Embedding.from_pretrained(table, freeze=False)
        self.rotary = RotaryTables(shape.rope, shape.head_dim, seq_len)
        self.layers = nn.ModuleDict({str(i): Block(shape, kernels) for i in range(shape.depth)})
        self.norm = nn.RMSNorm(shape.width, shape.norm_eps)

    def forward(self, inputs: Tensor, starts: Tensor | None = None) -> Tensor:
        cos, sin = self.rotary(inputs.shape[1])
        hidden = self.embed_tokens(inputs.flatten())
        for block in self.layers.values():
            hidden = block(hidden, cos, sin, starts)
        return self.norm(hidden)


class Decoder(Model):
    tp_plan = {"lm_head": "head"}

    def __init__(self, shape: Shape, seq_len: int, kernels: Kernels) -> None:
        super().__init__()
        self.shape, self.seq_len, self.vocab_size = shape, seq_len, shape.vocab_size
        self.description = f"{shape.family}, {shape.depth} layers of width {shape.width}"
        self.model = Trunk(shape, seq_len, kernels)
        self.lm_head = Head(shape.width, shape.vocab_size, shape.tied, kernels.logits_per_chunk)

    def forward(self, inputs: Tensor, targets: Tensor, starts: Tensor | None = None) -> Tensor:
        return self.lm_head(self.model(inputs, starts), targets.flatten(), self._tied_weight())

    def logits(self, hidden: Tensor) -> Tensor:
        """For looking at a model. Training never builds them whole."""
        weight = self._tied_weight() if self.shape.tied else self.lm_head.weight
        assert weight is not None
        return hidden @ weight.T

    def _tied_weight(self) -> Tensor | None:
        return self.model.embed_tokens.weight if self.shape.tied else None

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.model.layers.values())

    def ends(self) -> Sequence[nn.Module]:
        return [] if self.shape.tied else [self.model.embed_tokens, self.lm_head]

    def compiled_parts(self) -> Sequence[nn.Module]:
        return [*self.blocks(), self.lm_head.chunk_loss]

    def split_sizes(self) -> dict[str, int]:
        shape = self.shape
        return {
            "attention heads": shape.heads,
            "key-value heads": shape.kv_heads,
            "feed-forward width": shape.ffn_width,
        }

    def initial(self, name: str) -> Normal:
        if name.endswith("norm.weight"):
            return Normal(mean=1.0)
        if name.endswith(".bias"):
            return Normal()
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            # Keeps the residual stream's variance independent of depth (GPT-2).
            return Normal(std=self.shape.init_std / (2 * self.shape.depth) ** 0.5)
        return Normal(std=self.shape.init_std)

    def flops_per_token(self) -> float:
        """PaLM's count, as torchtitan's: attention is not halved for being causal."""
        shape = self.shape
        lookup_only = 0 if shape.tied else shape.vocab_size * shape.width
        attention = 12 * shape.depth * shape.heads * shape.head_dim * self.seq_len
        return 6.0 * (self.parameter_count() - lookup_only) + attention

    def activations(self) -> Activations:
        shape = self.shape
        attention = (3 * shape.heads + 3 * shape.kv_heads) * shape.head_dim
        return Activations(
            block_input=shape.width,
            recomputable=4 * shape.ffn_width,
            other=attention + 5 * shape.width,
            gathered=2 * shape.width,
        )
