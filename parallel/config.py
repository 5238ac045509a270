"""The `parallel` section."""

from dataclasses import dataclass

from ..common.settings import setting


@dataclass
class ParallelConfig:
    replicate: int = setting(1, "Copies of the model: DDP alone, HSDP with `shard`.", minimum=1)
    shard: int | None = setting(None, "FSDP degree. Takes the remaining ranks.", minimum=1)
    tp: int | None = setting(
        None, "Tensor parallel degree. 4 for large models on Trainium, otherwise 1.", minimum=1
    )
    cp: int = setting(1, "Context parallel degree.", minimum=1)
    pp: int = setting(1, "Pipeline parallel degree.", minimum=1)
    ep: int = setting(1, "Expert parallel degree, taken from the ranks of `shard`.", minimum=1)
    stages_per_rank: int = setting(
        1, "Pipeline stages on each rank: 1 is 1F1B, more is interleaved 1F1B.", minimum=1
    )
    traced: bool = setting(
        False, "Trace FSDP's collectives into the compiled graphs, in place of FSDP2's hooks."
    )
    reshard: bool | None = setting(
        None,
        "Free gathered weights after each use. By default they are kept, and gradients reduced "
        "once a step, where memory allows.",
    )
