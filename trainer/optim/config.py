"""The `optimizer` and `schedule` sections."""

from dataclasses import dataclass

from ...common.settings import setting


@dataclass
class OptimizerConfig:
    name: str = setting(
        "adamw", "`optimizer=NAME` sets it.", choices=("adamw", "muon", "sgd"), defines_run=True
    )
    lr: float = setting(3e-4, "Peak learning rate.", minimum=0, defines_run=True)
    clip: float = setting(1.0, "Largest gradient norm; 0 is no limit.", minimum=0, defines_run=True)
    weight_decay: float = setting(
        0.1, "Decoupled decay of matrices; norms and biases have none.", minimum=0, defines_run=True
    )
    compact: bool = setting(
        False,
        "Keep AdamW's weights, gradients and moments in bf16, rounding stochastically.",
        defines_run=True,
    )
    beta1: float = setting(0.9, "AdamW's beta1.", minimum=0, maximum=0.9999, defines_run=True)
    beta2: float = setting(0.95, "AdamW's beta2.", minimum=0, maximum=0.999999, defines_run=True)
    eps: float = setting(1e-8, "AdamW's epsilon.", minimum=1e-30, defines_run=True)


@dataclass
class ScheduleConfig:
    name: str = setting(
        "cosine",
        "After the warm-up: `cosine`, `wsd` (stable, then linear decay) or `constant`.",
        choices=("cosine", "wsd", "constant"),
        defines_run=True,
    )
    warmup: int = setting(
        2000, "Warm-up steps, at most a tenth of the run.", minimum=0, defines_run=True
    )
    decay: float = setting(
        0.2, "Share of the run over which `wsd` decays.", minimum=0, maximum=1, defines_run=True
    )
    floor: float = setting(
        0.1, "Final learning rate, as a share of the peak.", minimum=0, maximum=1, defines_run=True
    )
