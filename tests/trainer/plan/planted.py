"""Users' models that break Trainium's rules. A line's comment names the rule that it breaks."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import embedding, scaled_dot_product_attention

from myelin.models.base import Model, Normal


class Clean(Model):
    def __init__(self, vocab_size):
        super().__init__()
        self.table = nn.Embedding(vocab_size, 8)
        self.layer = nn.Linear(8, 8)
        self.register_buffer("positions", torch.ones(4096, 8))
        self.calls = 0

    def forward(self, inputs, targets):
        self.calls += 1
        x = self.layer(self.table(inputs) + self.positions[: inputs.shape[1]])
        self.plant(x, inputs)
        return x.float().sum()

    def plant(self, x, ids):
        pass

    def blocks(self):
        return [self.layer]

    def initial(self, name):
        return Normal()


class Operators(Clean):
    def __init__(self, vocab_size):
        super().__init__(vocab_size)
        torch.manual_seed(0)  # start-up
        torch.zeros(1, device="neuron")  # start-up

    def plant(self, x, ids):
        x[:, : self.calls].sum()  # static
        x.double()  # dtypes
        embedding(ids.long(), x[0])  # dtypes
        x.var()  # fallback
        x.sort()  # fallback
        x.sort(stable=True)
        x.sum().item()  # sync
        x.cpu().numpy()  # sync
        if (x > 0).any():  # sync
            raise AssertionError
        self.positions[ids]  # rope
        torch.empty_like(x).normal_(generator=torch.Generator())  # generator
        with ThreadPoolExecutor() as pool:
            pool.submit(lambda: x + 1).result()  # threads
        one, flag = torch.ones(1, device=x.device), torch.zeros(1, device=x.device)
        torch._amp_foreach_non_finite_check_and_unscale_([one], flag, one)  # optimizer
        beta = 0.9 ** min(self.calls, 2)
        rates = {"lr": 0.1, "beta1": beta, "beta2": 0.9, "weight_decay": 0.0, "eps": 1e-8}
        state, rates = [[one]] * 4 + [[], [one]], rates | {"amsgrad": False, "maximize": False}
        torch._fused_adamw_(*state, **rates)  # optimizer


class Attention(Clean):
    def plant(self, x, ids):
        q = x[:, None]
        scaled_dot_product_attention(q, q, q, is_causal=True)
        scaled_dot_product_attention(q, q, q, q @ q.mT > 0)  # attention
        scaled_dot_product_attention(q, q, q, dropout_p=0.1)  # attention fallback
        scaled_dot_product_attention(*[q[:, :, :1000]] * 3)  # attention
        scaled_dot_product_attention(*[q[:, :, :1024]] * 3)  # attention
        scaled_dot_product_attention(*[q[:, :, :100]] * 3)
        scaled_dot_product_attention(*[q.repeat(1, 1, 1, 32)] * 3)  # attention
        scaled_dot_product_attention(*[q.repeat(1, 513, 1, 1)] * 3)  # attention


class Collectives(Clean):
    def plant(self, x, ids):
        x = x.detach()
        if self.calls == 1:
            self.three = dist.new_group([0, 1, 3])
        dist.all_reduce(x)
        dist.all_reduce(x[:0])  # collectives
        dist.all_reduce(ids.long())  # collectives
        dist.all_reduce(x, dist.ReduceOp.PRODUCT)  # collectives
        dist.barrier()
        dist.barrier(self.three)  # barrier mesh
        dist.all_to_all_single(x[0, :3], x[0, 3:6], group=self.three)  # peers mesh
        dist.batch_isend_irecv([dist.P2POp(dist.isend, x, 1)])
        dist.batch_isend_irecv([dist.P2POp(dist.isend, x.mT, 1)])  # peers
        dist.isend(x, 1)  # peers
        dist.irecv(x)  # peers
        if dist.get_rank() == 0:
            dist.all_reduce(x.sum())  # order


class ShapeFromData(Clean):
    def plant(self, x, ids):
        x[ids > 0]  # sync


class Part(nn.Module):
    def forward(self, x, host, factor):  # static graph-inputs
        return x.cumprod(0) * factor + host  # fallback


class Compiled(Clean):
    part_class = Part

    def __init__(self, vocab_size):
        super().__init__(vocab_size)
        self.part, self.host = self.part_class(), torch.ones(1)

    def compiled_parts(self):
        return [self.part]

    def plant(self, x, ids):
        self.part(x.detach().mT, self.host, self.calls)


class BreakingPart(nn.Module):
    def forward(self, x, host, factor):
        print("a side effect")  # whole-graph
        return x + 1


class GraphBreak(Compiled):
    part_class = BreakingPart
