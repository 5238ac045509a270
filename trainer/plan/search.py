"""Ranks the ways to run a recipe on the target, by the quick estimates of memory and speed."""

from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

from ...common.errors import UserError
from ...parallel.layout import Layout, check_layout, resolve_layout
from ..config import Config
from ..memory import Footprint
from ..setup import Setup, setups_on
from .planner import open_offline
from .speed import EFFICIENCY, Speed, estimate_speed
from .target import Target


@dataclass(frozen=True)
class Option:
    setup: Setup
    speed: Speed
    warning: str | None

    @property
    def overrides(self) -> list[str]:
        setup, layout = self.setup, self.setup.layout
        share = setup.execution.recompute_share
        degrees = {name: getattr(layout, name) for name in ("pp", "replicate", "cp", "ep")}
        return [
            f"parallel.tp={layout.tp}",
            *(f"parallel.{name}={degree}" for name, degree in degrees.items() if degree > 1),
            f"parallel.reshard={str(setup.execution.reshard).lower()}",
            f"train.micro_batch={setup.micro_batch}",
            f"train.recompute={setup.execution.recompute}",
            *([f"train.recompute_share={share}"] if share < 1 else []),
        ]


def search(
    config: Config,
    target: Target,
    typed: Container[str] = (),
    efficiency: float = EFFICIENCY,
    count: int = 10,
) -> list[Option]:
    """The fastest setup of each layout that fits, best first.

    What the recipe sets, and the keys that are `typed`, stay as they are.
    """
    if not target.instance:
        raise UserError("--search ranks by a device's speed. Set cluster.instance to one.")
    footprint = Footprint(open_offline(config, target), config, target.backend)
    fitting: list[tuple[Setup, Speed]] = []
    for layout in _layouts(config, target, footprint, typed):
        timed = [
            (setup, speed)
            for setup in setups_on(layout, config, target.backend, footprint)
            if setup.is_comfortable_on(target.backend, target.world())
            if (speed := estimate_speed(config, target, footprint, setup, efficiency))
        ]
        fitting += sorted(timed, key=lambda pair: pair[1].step_s)[:1]

    options: dict[tuple[int, ...], Option] = {}
    for setup, speed in sorted(fitting, key=lambda pair: pair[1].step_s):
        layout = setup.layout
        family = layout.pp, layout.replicate, layout.tp  # a slower cp or ep in it adds nothing
        if family not in options:
            with suppress(UserError):  # last, because walking a large mesh is the slow part
                target.backend.check_layout(layout)
                options[family] = Option(setup, speed, target.backend.layout_warning(layout))
        if len(options) == count:
            break
    return list(options.values())


def _layouts(
    config: Config, target: Target, footprint: Footprint, typed: Container[str]
) -> Iterator[Layout]:
    divisors = [n for n in range(1, target.ranks + 1) if target.ranks % n == 0]
    limits = {"tp": 8, "cp": 32, "pp": 16, "ep": 64, "replicate": target.ranks}
    choices = {}
    for name, limit in limits.items():
        stated = getattr(config.parallel, name)
        is_fixed = stated not in (None, 1) or (stated and f"parallel.{name}" in typed)
        choices[name] = [stated] if is_fixed else [n for n in divisors if n <= limit]
    for degrees in product(*choices.values()):
        try:
            parallel = replace(config.parallel, **dict(zip(choices, degrees, strict=True)))
            layout = resolve_layout(parallel, target.ranks)
            check_layout(layout, footprint.model, config.data.seq_len)
        except UserError:
            continue
        yield layout
