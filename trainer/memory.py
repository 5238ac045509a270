"""A quick estimate of one rank's peak memory, for choosing settings before anything is built.

`myelin plan` traces the step instead, and the tests hold this estimate to those traces.
"""

import operator
from dataclasses import dataclass

from torch import nn

from ..models.base import Model
from ..models.decoder import Decoder
from ..models.kernels.banded import LONGEST_KEPT
from ..models.kernels.grouped import block_size
from ..models.moe import Experts
from ..parallel.layout import Layout, balance_stages
from ..parallel.recompute import block_modes
from ..parallel.sharded import Execution, keeps_weights_resident
from .backends.base import Backend
from .config import Config
from .optim.choice import OPTIMIZERS

_FP32 = 4
_WITH_GRADIENTS = 1.4  # times a block's activations, during its backward pass; fitted to traces


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    state: float  # master weights and optimizer moments
    total: float
    scores: float  # on top of the total, if attention has no kernel
    pipeline_rank: int  # the one that needs the most


@dataclass(frozen=True)
class Weights:
    """A count of parameters."""

    total: float
    trainable: float
    in_experts: float

    @staticmethod
    def of(module: nn.Module) -> "Weights":
        experts = (part for part in module.modules() if isinstance(part, Experts))
        return Weights(
            sum(p.numel() for p in module.parameters()),
            sum(p.numel() for p in module.parameters() if p.requires_grad),
            sum(p.numel() for part in experts for p in part.parameters()),
        )

    def __add__(self, other: "Weights") -> "Weights":
        return Weights(*map(operator.add, vars(self).values(), vars(other).values()))

    def __mul__(self, factor: float) -> "Weights":
        return Weights(self.total * factor, self.trainable * factor, self.in_experts * factor)

    def gathered(self, layout: Layout) -> "Weights":
        """What a rank computes with, once FSDP has gathered it."""
        elsewhere = self.in_experts * (1 - 1 / layout.ep)
        return self * (1 - elsewhere / max(self.total, 1))


class Footprint:
    """Counts a model once, to estimate any number of ways to run it."""

    def __init__(self, model: Model, config: Config, backend: Backend) -> None:
        self.model, self.config, self.backend = model, config, backend
        self.kernels, self.seq_len = backend.kernels, config.data.seq_len
        self.shape = model.shape if isinstance(model, Decoder) else None
        self.moments = OPTIMIZERS[config.optimizer.name].moments
        self.block_moments = 1 if config.optimizer.name == "muon" else self.moments
        # Inductor recomputes cheap values in the backward pass. AWS's compiler saves them all.
        self.compiler_saves_less = backend.compile_backend == "inductor"
        window = self.shape and self.shape.window
        self.is_bounded = config.data.isolate_documents or bool(window and window < self.seq_len)

        blocks = model.blocks()
        self.depth, self.flops_per_token = len(blocks), model.flops_per_token()
        self.block = Weights.of(nn.ModuleList(blocks)) * (1 / max(self.depth, 1))
        self.outside = Weights.of(model) + self.block * -self.depth
        matrices = [p.shape for p in blocks[0].parameters() if p.dim() > 1] if blocks else []
        self.width = self.shape.width if self.shape else min(map(max, matrices), default=0)
        self._features = sum(size[-1] + size[-2] for size in matrices)

    def estimate(self, layout: Layout, execution: Execution, tokens: int, count: int) -> Memory:
        """For `count` micro-batches of `tokens` each."""
        ranks = range(layout.pp)
        estimates = (self._on_rank(rank, layout, execution, tokens, count) for rank in ranks)
        return max(estimates, key=lambda memory: memory.total)

    def modes(self, execution: Execution) -> dict[str, float]:
        """The share of the blocks under each mode of recomputation."""
        modes = block_modes(self.depth, execution.recompute, execution.recompute_share)
        return {mode: modes.count(mode) / self.depth for mode in set(modes)}

    def parts(self, rank: int, layout: Layout) -> tuple[int, Weights, Weights]:
        """A pipeline rank's count of blocks, each block's weights and the rest, after TP."""
        depth, outside = self.depth, self.outside * (1 / layout.tp if self.shape else 1)
        if layout.pp > 1:
            count = layout.pp * layout.stages_per_rank
            stages = balance_stages(self.depth, count, self.model.head_cost())
            depth = sum(map(len, stages[rank :: layout.pp]))
        if self.shape and layout.pp > 1:
            outside *= (rank in (0, layout.pp - 1)) * (1 if self.shape.tied else 0.5)
        return depth, self.block * (1 / layout.tp), outside

    def expert_rows(self, layout: Layout, tokens: float) -> tuple[float, float]:
        """Of a layer's dispatch buffer, which fits any routing, and the weights copied for it."""
        assert self.shape and self.shape.experts
        experts, seen = self.shape.experts, tokens / layout.cp * layout.ep
        held = experts.count // layout.ep
        rows = seen * min(experts.active, held)
        if self.kernels.has_grouped_matmul:
            return rows, 0
        block = block_size(int(seen * experts.active), experts.count)
        return rows + held * block, rows / block + held

    def _on_rank(
        self, rank: int, layout: Layout, execution: Execution, tokens: int, count: int
    ) -> Memory:
        """The peak comes as a backward pass begins, with activations, or ends, with gradients."""
        size, shards = execution.dtype.itemsize, layout.fsdp_ranks
        depth, block, outside = self.parts(rank, layout)
        own = block * depth + outside
        moments = depth * block.trainable * self.block_moments + outside.trainable * self.moments
        master = execution.weight_dtype.itemsize
        state = (size * (own.total - own.trainable) + master * (own.trainable + moments)) / shards
        gradients = master * own.trainable / shards

        # A pipeline's earlier ranks begin more micro-batches before they finish one.
        in_flight = min(layout.pp - rank, count)
        if layout.stages_per_rank > 1:
            chunks = (layout.stages_per_rank - 1) * layout.pp + 2 * (layout.pp - rank) - 1
            in_flight = min(chunks / layout.stages_per_rank, count)
        saved, modes = self._activations(layout, execution, tokens), self.modes(execution)
        activations = in_flight * depth * sum(saved[mode] * share for mode, share in modes.items())
        not_rerun = in_flight * depth * (1 - modes.get("full", 0))
        hidden = tokens / layout.cp / layout.tp * self.width * size
        ends = 2 * layout.stages_per_rank - (rank in (0, layout.pp - 1))
        resting = ends * count * hidden if layout.pp > 1 else 0  # receive buffers, one for each

        block, own = block.gathered(layout), own.gathered(layout)
        end = outside * (0.5 if self.shape and not self.shape.tied and layout.pp == 1 else 1)
        uses_fsdp2 = shards * layout.replicate > 1 and not execution.traced
        accumulated, in_use = gradients, 0.0
        if layout.ranks == 1 and keeps_weights_resident(self.model, layout, execution):
            resting += gradients + (size < master) * size * (block * depth + end).total
            # Matmuls add to the gradients in place, so no pass makes any of its own.
            gradients, accumulated, block, end = 0, 0, block * 0, end * 0
        elif uses_fsdp2 and not execution.reshard:
            resting += own.total * size
            accumulated = own.trainable * (_FP32 if count > 1 or shards == 1 else 0)
        elif uses_fsdp2:
            in_use = size * (end.total + max(end.total, 2 * block.total))
        elif shards > 1:  # traced: what is gathered is saved for the backward pass
            activations += (not execution.reshard) * not_rerun * block.total * size
            in_use = size * (end.total + block.total)
        elif size < master:  # and so are copies in the working precision
            activations += not_rerun * block.trainable * size
            in_use = size * (end.trainable + block.trainable)

        reducing = _FP32 * (shards * layout.replicate > 1)
        backward = _WITH_GRADIENTS * saved["none"] - saved[execution.recompute]
        backward += block.trainable * (size + reducing)
        loss = self._loss(layout, execution, tokens, end) if rank == layout.pp - 1 else 0
        if uses_fsdp2 and (execution.reshard or count == 1):
            # FSDP2 holds each reduction's input until the next, even across micro-batches.
            backward += _FP32 * max(end.trainable, block.trainable)
            loss += _FP32 * end.trainable * (count > 1)
        ending = max(gradients, accumulated) + max(backward, end.trainable * (size + 2 * reducing))

        def peak(scores: float) -> float:
            """`scores` is one block's matrix. Its backward pass makes two or three more."""
            beginning = (count > 1) * accumulated + activations + not_rerun * scores
            attending = backward - _WITH_GRADIENTS * (saved["none"] - saved["selective"])
            beginning += max(backward, attending + (2 + ("full" in modes)) * scores, loss)
            return state + resting + in_use + max(beginning, ending)

        heads = self.shape.heads / layout.tp / layout.cp if self.shape else 0
        masked = peak(heads * tokens * self.seq_len * _FP32)
        return Memory(state, peak(0), masked - peak(0), rank)

    def _activations(self, layout: Layout, execution: Execution, tokens: int) -> dict[str, float]:
        """The bytes that a block saves for the backward pass, under each mode of recomputation."""
        shape, size, tp = self.shape, execution.dtype.itemsize, layout.tp
        seen = tokens / layout.cp  # by the layers that TP splits
        block_input = seen / tp * self.width
        if not shape:  # an unknown block: about what goes into and comes out of each matrix
            whole_input = seen * self.width * size
            everything = seen * (self._features / tp + 8 * self.width) * size
            return {"none": everything} | dict.fromkeys(("selective", "full"), whole_input)

        is_lean = bool(execution.compile) and self.compiler_saves_less
        in_place = self._works_in_place(execution)
        # Plain norms save their input and output in fp32.
        widening = 1 if is_lean or in_place else 2 * _FP32 / size
        heads, kv_heads = shape.heads / tp, max(shape.kv_heads / tp, layout.cp)
        attention = seen * (2 + widening * shape.qk_norm) * (heads + kv_heads) * shape.head_dim
        skips_blocks = execution.compiles_to_triton or in_place
        if self.is_bounded and self.compiler_saves_less and not skips_blocks:
            attention += tokens * self.seq_len  # SDPA saves its mask
        if in_place and self.seq_len <= LONGEST_KEPT:
            attention += seen * heads * self.seq_len / 2  # the bands' probabilities
        narrowing = 1 / size if execution.fp8 else 1  # of what a linear layer saves of its input
        normed = narrowing * seen * self.width
        is_fused = (execution.fuses_operands or in_place) and not shape.experts
        per_unit = narrowing + (2 if is_lean or is_fused else 3)
        if experts := shape.experts:
            rows, copies = self.expert_rows(layout, tokens)
            outputs = seen * layout.ep * experts.active
            feed_forward = (rows + outputs) * self.width + block_input
            feed_forward += (rows * per_unit + 3 * copies * self.width) * experts.width / tp
        else:
            feed_forward = normed + seen * per_unit * shape.ffn_width / tp
        return {
            "none": (attention + normed + 2 * widening * block_input + feed_forward) * size,
            "selective": (attention + normed + 2 * block_input) * size,
            "full": block_input * size,
        }

    def _works_in_place(self, execution: Execution) -> bool:
        return not execution.compile and self.kernels.works_in_place(execution.dtype)

    def _loss(self, layout: Layout, execution: Execution, tokens: int, head: Weights) -> float:
        size, seen = execution.dtype.itemsize, tokens / layout.cp
        logits = seen * (self.model.vocab_size or 0) / layout.tp
        if not self.shape:
            return logits * (size + 2 * _FP32)
        chunk = self.kernels.chunk_size(self.shape.vocab_size * self.width)
        chunk = min(logits, chunk * (2 if execution.fp8 else 1))
        per_logit = 2 * size if execution.compile or execution.fuses_operands else size + 2 * _FP32
        if self._works_in_place(execution):
            per_logit = size
        gradient = _FP32 + (2 * size if size < _FP32 else 0) if chunk < logits else size
        return chunk * per_logit + head.trainable * gradient + 3 * seen * self.width * size
