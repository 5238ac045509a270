"""Lets one process play a rank of a large job, for `plan` and `precompile`. Nothing is sent."""

from typing import Any

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from ..parallel.layout import Layout


def join_fake_group(layout: Layout, rank: int, device_type: str = "cpu") -> None:
    if layout.ranks > 1:
        backends = ",".join(f"{name}:fake" for name in sorted({"cpu", device_type}))
        dist.init_process_group(backends, store=FakeStore(), rank=rank, world_size=layout.ranks)
    if layout.pp > 1:
        from torch.distributed.pipelining import _utils, schedules

        # Stages first ask each other if all know their shapes. Ours do, and nobody would answer.
        def agree(_schedule: object, stages: list[Any], *_: object) -> None:
            for stage in stages:
                stage._inference_mode = _utils.InferenceMode.STATIC

        schedules._PipelineSchedule._warmup_p2p = agree  # pyright: ignore
