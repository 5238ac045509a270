"""The `cluster` section."""

from dataclasses import dataclass

from ..common.settings import setting


@dataclass
class ClusterConfig:
    instance: str | None = setting(None, "Instance type, for `plan` and `submit`.", as_typed=True)
    nodes: int = setting(1, "Number of nodes, for `plan` and `submit`.", minimum=1)
    ranks_per_node: int | None = setting(
        None, "Ranks that a lone process starts. One per accelerator.", minimum=1
    )
