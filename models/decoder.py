"""The decoder-only language model. Its parameters carry their Hugging Face names."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .base import Model, Normal
from .kernels.choice import Kernels
from .layers import Block, Norm
from .loss import Head
from .rope import RotaryTables
from .shape import Shape


class Trunk(nn.Module):
    """Token ids [batch, sequence] to final hidden states [tokens, width]."""

    tp_plan = {"embed_tokens": "embedding"}

    def __init__(self, shape: Shape, seq_len: int, kernels: Kernels) -> None:
        super().__init__()
        table = torch.empty(shape.vocab_size, shape.width, device="meta")
        self.embed_tokens = nn.Embedding.from_pretrained(table, freeze=False)
        self.rotary = RotaryTables(shape.rope, shape.head_dim, seq_len)
        self.layers = nn.ModuleDict({str(i): Block(shape, kernels) for i in range(shape.depth)})
        self.norm = Norm(shape.width, shape.norm_eps, kernels)

    def forward(self, inputs: Tensor, starts: Tensor | None = None) -> Tensor:
        return self.transform(self.embed_tokens(inputs.flatten()), inputs.shape[1], starts)

    def transform(self, hidden: Tensor, seq_len: int, starts: Tensor | None) -> Tensor:
        cos, sin = self.rotary(seq_len)
        if self.training and torch.is_grad_enabled():
            # Or after a frozen embedding, the first block would need a graph of its own.
            hidden.requires_grad_()
        for block in self.layers.values():
            hidden = block(hidden, cos, sin, starts)
        return self.norm(hidden)


class Decoder(Model):
    tp_plan = {"lm_head": "head"}
    may_draw_randomly = False

    def __init__(self, shape: Shape, seq_len: int, kernels: Kernels) -> None:
        super().__init__()
        self.shape, self.seq_len, self.vocab_size = shape, seq_len, shape.vocab_size
        self.description = f"{shape.family}, {shape.depth} layers of width {shape.width}"
        self.model = Trunk(shape, seq_len, kernels)
        chunk_size = kernels.chunk_size(shape.vocab_size * shape.width)
        with torch.device("meta"):  # or a vocabulary too large to fit would fail here, unexplained
            self.lm_head = Head(shape.width, shape.vocab_size, shape.tied, chunk_size)
        self.width, self.context_heads = shape.width, shape.heads
        if shape.experts:
            self.expert_count = shape.experts.count
            self.description += f", {shape.experts.active} of {shape.experts.count} experts active"

    def forward(self, inputs: Tensor, targets: Tensor, starts: Tensor | None = None) -> Tensor:
        tied_to = self.model.embed_tokens if self.shape.tied else None
        return self.lm_head(self.model(inputs, starts), targets.flatten(), tied_to)

    def logits(self, hidden: Tensor) -> Tensor:
        """For looking at a model. Training never builds them whole."""
        weight = (self.model.embed_tokens if self.shape.tied else self.lm_head).weight
        assert weight is not None
        return hidden @ weight.T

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
            "feed-forward width": shape.experts.width if shape.experts else shape.ffn_width,
        }

    def stage(self, blocks: range, is_first: bool, is_last: bool) -> Model:
        return Stage(self, blocks, is_first, is_last)

    def head_cost(self) -> float:
        head = self._flops_per_weight() * self.shape.vocab_size * self.shape.width
        return head / ((self.flops_per_token() - head) / self.shape.depth)

    def shared_by_end_stages(self) -> list[str]:
        return ["model.embed_tokens.weight"] if self.shape.tied else []

    def initial(self, name: str) -> Normal:
        if name.endswith("norm.weight"):
            return Normal(mean=1.0)
        if name.endswith(".bias"):
            return Normal()
        if name.endswith(("o_proj.weight", "down_proj.weight", "experts.down_proj")):
            # Keeps the residual stream's variance independent of depth (GPT-2).
            return Normal(std=self.shape.init_std / (2 * self.shape.depth) ** 0.5)
        return Normal(std=self.shape.init_std)

    def flops_per_token(self) -> float:
        """PaLM's count, as torchtitan's: attention is not halved for being causal."""
        shape = self.shape
        attention_width = (2 * shape.heads + 2 * shape.kv_heads) * shape.head_dim
        matrices = 2 if shape.activation == "relu2" else 3
        experts = shape.experts
        ffn_width = experts.active * experts.width if experts else shape.ffn_width
        per_block = attention_width + matrices * ffn_width + self.expert_count
        weights = (shape.depth * per_block + shape.vocab_size) * shape.width
        return (
            self._flops_per_weight() * weights
            + 12 * shape.depth * shape.heads * shape.head_dim * self.seq_len
        )

    def _flops_per_weight(self) -> float:
        return 6.0 if self.model.norm.weight.requires_grad else 4.0  # LoRA skips weight gradients


class Stage(Model):
    """Some of a decoder's blocks, with its embedding if first, and its head if last."""

    def __init__(self, whole: Decoder, blocks: range, is_first: bool, is_last: bool) -> None:
        super().__init__()
        self.is_first, self.tied = is_first, whole.shape.tied
        self.model = copy.copy(whole.model)
        self.model._modules = dict(whole.model._modules)
        self.model.layers = nn.ModuleDict({str(i): whole.model.layers[str(i)] for i in blocks})
        self.lm_head = whole.lm_head if is_last else None
        if not is_last:
            self.model.register_module("norm", nn.Identity())
        if not (is_first or (is_last and self.tied)):
            del self.model.embed_tokens

    def forward(
        self, received: Tensor, inputs: Tensor, targets: Tensor, starts: Tensor | None = None
    ) -> Tensor:
        hidden = self.model.embed_tokens(inputs.flatten()) if self.is_first else received
        hidden = self.model.transform(hidden, inputs.shape[1], starts)
        if self.lm_head is None:
            return hidden
        tied_to = self.model.embed_tokens if self.tied else None
        return self.lm_head(hidden, targets.flatten(), tied_to)

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.model.layers.values())
