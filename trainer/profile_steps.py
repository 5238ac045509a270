"""Reads the `profile` setting. Free of torch."""

import re

from ..common.errors import UserError


def profiled_steps(setting: str | None) -> range:
    if setting is None:
        return range(0)
    match = re.fullmatch(r"\s*(\d+)(?:\s*-\s*(\d+))?\s*", setting)
    if match and (steps := range(int(match[1]), int(match[2] or match[1]) + 1)) and steps.start:
        return steps
    raise UserError(f"profile={setting} is not a step or a range of steps. Try profile=10-12.")
