"""One declaration per setting gives its default, its check, its docs and its part in the hash."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from .errors import UserError


@dataclass(frozen=True)
class Setting:
    default: Any
    help: str
    choices: tuple[Any, ...] = ()
    minimum: float | None = None
    maximum: float | None = None
    defines_run: bool = False  # another value makes it another experiment
    as_typed: bool = False  # a path or a name: kept away from Hydra's override grammar

    def check(self, key: str, value: Any) -> None:
        if value is None:
            return
        if value == "" != self.default:  # as from a shell variable that is not set
            raise UserError(f"{key}= has no value. Give one, or leave the setting out.")
        if self.choices and value not in self.choices:
            choices = ", ".join(str(choice).lower() for choice in self.choices)
            raise UserError(f"{key}={value} is not valid. Choose from {choices}.")
        if self.minimum is not None and not value >= self.minimum:
            raise UserError(f"{key}={value} is too small. Use {self.minimum} or more.")
        if self.maximum is not None and not value <= self.maximum:
            raise UserError(f"{key}={value} is too large. Use {self.maximum} or less.")


def setting(default: Any, help: str, **rules: Any) -> Any:
    """A dataclass field. `rules` are the other fields of `Setting`."""
    metadata = {"setting": Setting(default, help, **rules)}
    return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Setting, Any]]:
    """The dotted key, declaration and value of every setting in a config section."""
    for member in fields(section):
        value = getattr(section, member.name)
        if is_dataclass(value):
            yield from walk(value, f"{prefix}{member.name}.")
        else:
            yield prefix + member.name, member.metadata["setting"], value
