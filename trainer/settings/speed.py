"""The `speed` section: GPU paths that stay off until they have been run on a GPU."""

from dataclasses import dataclass

from ...common.settings import setting


@dataclass
class SpeedConfig:
    replay: bool = setting(
        False, "Replay each step as one CUDA graph. For steps that kernel launches limit."
    )
    flex_attention: bool = setting(
        False, "Skip the blocks that isolated documents mask, with compiled FlexAttention on CUDA."
    )
