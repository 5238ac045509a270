"""The `cluster` section."""

from dataclasses import dataclass

from ...common.settings import setting


@dataclass
class ClusterConfig:
    instance: str | None = setting(
        None, "Instance type, for `plan` and `submit`; `cpu` tries them out.", as_typed=True
    )
    nodes: int = setting(1, "Number of nodes, for `plan` and `submit`.", minimum=1)
    ranks_per_node: int | None = setting(
        None, "Ranks that a lone process starts. One per accelerator.", minimum=1
    )
    partition: str | None = setting(None, "Slurm partition of the job.", as_typed=True)
    account: str | None = setting(None, "Slurm account to charge.", as_typed=True)
    time: str | None = setting(
        None,
        "Time limit of one allocation, as sbatch takes it: `12:00:00`, `2-0`. The job requeues "
        "itself until the run is done.",
        as_typed=True,
    )
    notice: int = setting(
        300, "Seconds before the time limit at which the job saves.", minimum=1, maximum=65535
    )
    restarts: int = setting(
        3, "Restarts in a row with no new checkpoint, before the job gives up.", minimum=0
    )
    sbatch: str = setting("", "More sbatch options: `--qos=high --mail-type=FAIL`.", as_typed=True)
    prepare_partition: str | None = setting(
        None, "Partition for tokenizing. By default the job's own.", as_typed=True
    )
    prepare_nodes: int = setting(1, "Nodes that share the tokenizing.", minimum=1)
