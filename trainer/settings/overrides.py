"""Reads KEY=VALUE words, and says what a key that does not exist may have meant."""

import re
from difflib import get_close_matches

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString

from ...common.errors import UserError
from ...common.settings import walk
from ..config import Config

SETTINGS = {key: declared for key, declared, _ in walk(Config())}
GROUPS = ("data", "optimizer")


def split(override: str) -> tuple[str, str]:
    key, has_value, value = override.partition("=")
    if not has_value:
        raise UserError(
            f"'{override}' is not a setting. Write KEY=VALUE, as in recipe=tiny train.steps=100."
        )
    key = key.lstrip("+")  # Hydra's mark for a new key, which no key needs here
    if key not in GROUPS and not setting_of(key):
        raise UserError(no_such_setting(key))
    return key, value


def setting_of(key: str) -> str | None:
    """`key` itself, or the setting that it is a field of: `model.config.head_dim`."""
    return next((known for known in SETTINGS if f"{key}.".startswith(f"{known}.")), None)


def for_hydra(key: str, value: str) -> str:
    value = quote(value) if _is_taken_as_typed(key, value) else value
    return f"{key}={value}" if key in GROUPS else f"++{key}={value}"


def swept_values(override: str) -> list[str]:
    """One override for each value that a `--multirun` gives this key."""
    key, value = split(override)
    if _is_taken_as_typed(key, value):
        return [f"{key}={one}" for one in value.split(",")]
    parsed = OverridesParser.create().parse_override(override)
    values = parsed.sweep_string_iterator() if parsed.is_sweep_override() else [value]
    return [f"{key}={one}" for one in values]


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def no_such_setting(key: str) -> str:
    name = key.rpartition(".")[2]
    words = name.split("_")
    guesses = (
        [known for known in SETTINGS if name in known.split(".")]
        or get_close_matches(key, SETTINGS, n=1, cutoff=0.75)
        or [known for known, it in SETTINGS.items() if words[1:] and " ".join(words) in it.help]
        or [known for known in SETTINGS if set(words) & set(re.split("[._]", known))]
    )
    hint = f"Did you mean {' or '.join(guesses[:4])}?" if guesses else "--cfg job lists them all."
    return f"There is no setting '{key}'. {hint}"


def _is_taken_as_typed(key: str, value: str) -> bool:
    is_for_hydra = value == "null" or re.fullmatch(r"""'.*'|".*"|\{.*\}|\[.*\]""", value)
    return key in SETTINGS and SETTINGS[key].as_typed and not is_for_hydra
