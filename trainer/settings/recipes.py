"""Finds recipes, and reads which settings each one states. Hydra then merges their values."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from ...common.errors import UserError, suggest
from .overrides import SETTINGS, no_such_setting

SHIPPED = Path(__file__).parents[2] / "recipes"


def recipe_names(config_dir: str | None = None) -> list[str]:
    return sorted({file.stem for file in _files(config_dir)})


def stated_settings(recipe: str, config_dir: str | None) -> list[set[str]]:
    """Those of each recipe that `recipe` is made of. A later one wins."""
    if recipe not in (names := recipe_names(config_dir)):
        raise UserError(
            f"recipe={recipe} does not exist. {suggest(recipe, names)} "
            "For your own DIR/recipe/NAME.yaml, give --config-dir DIR recipe=NAME."
        )
    return list(_layers(recipe, _files(config_dir)))


def _files(config_dir: str | None) -> set[Path]:
    if config_dir and not Path(config_dir, "recipe").is_dir():
        raise UserError(f"--config-dir {config_dir} has no recipe/ folder. Put recipes in one.")
    folders = (Path(folder).resolve() for folder in (SHIPPED, config_dir) if folder)
    return {file for folder in folders for file in folder.glob("recipe/*.yaml")}


def _layers(recipe: str, files: set[Path]) -> Iterator[set[str]]:
    named = [file for file in files if file.stem == recipe]
    if len(named) > 1:  # Hydra would take the shipped one without a word
        raise UserError(f"Your recipe/{recipe}.yaml has the name of a shipped recipe. Rename it.")
    for file in named:
        content: Any = OmegaConf.to_container(OmegaConf.load(file))
        bases = (isinstance(content, dict) and content.pop("defaults", None)) or []
        for base in bases if "_self_" in bases else [*bases, "_self_"]:
            if base == "_self_":
                yield set(_keys(file, content, ""))
            else:
                yield from _layers(base, files - {file})


def _keys(file: Path, content: Any, section: str) -> Iterator[str]:
    within = [key for key in SETTINGS if key.startswith(section)]
    if not isinstance(content, dict) or any("." in str(name) for name in content):
        example = next(key for key in within if "." in key).replace(".", ":\n  ", 1)
        raise UserError(f"{file}: write each setting under its section, as in\n{example}: ...")
    for name, value in content.items():
        key = f"{section}{name}"
        if key in SETTINGS:
            yield key
        elif any(known.startswith(f"{key}.") for known in within):
            yield from _keys(file, value, f"{key}.")
        else:
            raise UserError(f"{file}: {no_such_setting(key)}")
