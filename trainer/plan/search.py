"""Ranks the ways to run a recipe on the target, by the quick estimates of memory and speed."""

from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

from ...common.errors import UserError
from ...parallel.layout import Layout, check_layout, resolve_layout
from ..backends.target import Target
from ..config import Config
from ..memory import Footprint
from ..setup import Setup, setups_on
from .planner import open_offline
from .speed import Speed, estimate_speed

_SHOWN = 10


@dataclass(frozen=True)
class Option:
    setup: Setup
    speed: Speed
    warning: str | None

    @property
    def overrides(self) -> list[str]:
        layout, execution = self.setup.layout, self.setup.execution
        degrees = {name: getattr(layout, name) for name in ("pp", "replicate", "cp", "ep")}
        share = execution.recompute_share
        return [
            f"parallel.tp={layout.tp}",
            *(f"parallel.{name}={degree}" for name, degree in degrees.items() if degree > 1),
            f"parallel.reshard={str(execution.reshard).lower()}",
            f"train.micro_batch={self.setup.micro_batch}",
            f"train.recompute={execution.recompute}",
            *([f"train.recompute_share={share}"] if share < 1 else []),
        ]


def search(
    config: Config, target: Target, typed: Container[str], efficiency: float, price: float | None
) -> list[Option]:
    """The fastest setups that fit, best first. What the recipe sets or is `typed` stays fixed."""
    if not target.instance:
        raise UserError("--search ranks by a device's speed. Set cluster.instance to one.")
    footprint = Footprint(open_offline(config, target), config, target.backend)
    fitting = [
        Option(setup, speed, target.backend.layout_warning(layout))
        for layout in _layouts(footprint, target.world.size, typed)
        for setup in setups_on(layout, footprint)
        if setup.is_comfortable_on(target.world)
        if (speed := estimate_speed(setup, target, efficiency, price))
    ]
    best: dict[tuple[int, ...], Option] = {}
    tried: set[Layout] = set()
    for option in sorted(fitting, key=lambda option: option.speed.step_s):
        layout = option.setup.layout
        family = layout.pp, layout.replicate, layout.tp  # a slower cp or ep in it adds nothing
        if len(best) < _SHOWN and family not in best and layout not in tried:
            tried.add(layout)
            with suppress(UserError):  # last, because walking a large mesh is the slow part
                target.backend.check_layout(layout)
                best[family] = option
    return list(best.values())


def _layouts(footprint: Footprint, ranks: int, typed: Container[str]) -> Iterator[Layout]:
    config, choices = footprint.config, {}
    for name, limit in {"tp": 8, "cp": 32, "pp": 16, "ep": 64, "replicate": ranks}.items():
        stated = getattr(config.parallel, name)
        is_fixed = stated not in (None, 1) or (stated and f"parallel.{name}" in typed)
        choices[name] = [stated] if is_fixed else [n for n in range(1, limit + 1) if ranks % n == 0]
    for degrees in product(*choices.values()):
        with suppress(UserError):
            parallel = replace(config.parallel, **dict(zip(choices, degrees, strict=True)))
            layout = resolve_layout(parallel, ranks)
            check_layout(layout, footprint.model, config.data.seq_len)
            yield layout
