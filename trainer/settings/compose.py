"""From a recipe and overrides to a checked `Config`, through Hydra. Free of torch."""

import itertools
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from ...common.errors import UserError, suggest
from ...common.settings import walk
from ...models.config import brings_shape
from ..config import Config

_RECIPES = Path(__file__).parents[2] / "recipes"
_GROUPS = ("data", "optimizer")
_SETTINGS = {key: declared for key, declared, _ in walk(Config())}

ConfigStore.instance().store(name="schema", node=Config)
OmegaConf.register_new_resolver("stdlib", lambda: sysconfig.get_path("stdlib"), replace=True)
OmegaConf.register_new_resolver("recipes", lambda: str(_RECIPES), replace=True)


def _scratch_or_pretrained(from_scratch: Any, for_pretrained: Any, *, _root_: Any) -> Any:
    """For a recipe's value that would harm published weights, whoever then names some."""
    return for_pretrained if brings_shape(_root_.model.pretrained) else from_scratch


OmegaConf.register_new_resolver("scratch_or_pretrained", _scratch_or_pretrained, replace=True)


def compose(overrides: Sequence[str], config_dir: str | None = None) -> Config:
    """`config_dir` holds the user's own recipes, as `recipe/NAME.yaml`."""
    typed = dict(_split(override) for override in overrides)
    if (pretrained := typed.get("model.pretrained")) != "null" and brings_shape(pretrained):
        typed.setdefault("data.tokenizer", "null")  # or a recipe's would win
    if "train.steps" in typed:
        typed.setdefault("train.epochs", "null")  # or a recipe's epochs would win
    recipe = typed.pop("recipe", "tiny")
    recipes = recipe_names(config_dir)
    if recipe not in recipes:
        raise UserError(f"recipe={recipe} does not exist. {suggest(recipe, recipes)}")
    arguments = [f"recipe@_global_={_quote(recipe)}"]
    arguments += [_for_hydra(key, value) for key, value in typed.items()]
    if config_dir:
        arguments.append(f"hydra.searchpath=[{_quote(f'file://{Path(config_dir).resolve()}')}]")
    with (
        _explained(),
        warnings.catch_warnings(action="ignore"),
        hydra.initialize_config_module("myelin.recipes", version_base="1.3"),
    ):
        composed = hydra.compose("config", arguments)
        composed.recipe = recipe
        if brings_shape(composed.model.pretrained) and any("model.config" in key for key in typed):
            raise UserError(
                "model.pretrained brings its own shape. Leave out model.config, or set "
                "model.pretrained=null."
            )
        return _completed(composed)


def sweep(overrides: Sequence[str]) -> list[list[str]]:
    """The overrides of each point of a `--multirun`."""
    axes = []
    for override in overrides:
        key, value = _split(override)
        if _is_taken_as_typed(key, value):
            values: Any = value.split(",")
        else:
            with _explained():
                parsed = OverridesParser.create().parse_override(override)
                values = parsed.sweep_string_iterator() if parsed.is_sweep_override() else [value]
        axes.append([f"{key}={value}" for value in values])
    return [list(point) for point in itertools.product(*axes)]


def to_yaml(config: Config) -> str:
    """What `load` reads back. Text that looks like an interpolation stays text."""
    return yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True, width=1000)


def load(path: Path) -> Config:
    """A config as `to_yaml` wrote it, such as a run folder's `config.yaml`."""
    with _explained():
        saved = _escaped(yaml.safe_load(path.read_bytes()))
        return _completed(OmegaConf.merge(OmegaConf.structured(Config), saved))


def recipe_names(config_dir: str | None = None) -> list[str]:
    if config_dir and not Path(config_dir, "recipe").is_dir():
        raise UserError(f"--config-dir {config_dir} has no recipe/ folder. Put recipes in one.")
    folders = [_RECIPES, *([Path(config_dir)] if config_dir else [])]
    return sorted({file.stem for folder in folders for file in folder.glob("recipe/*.yaml")})


def _completed(composed: Any) -> Config:
    config = OmegaConf.to_object(composed)
    assert isinstance(config, Config)
    config.complete()
    return config


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value


def _split(override: str) -> tuple[str, str]:
    key, has_value, value = override.partition("=")
    if not has_value:
        raise UserError(f"'{override}' is not a setting. Write KEY=VALUE, as in train.steps=100.")
    return key, value


def _is_taken_as_typed(key: str, value: str) -> bool:
    declared = _SETTINGS.get(key.lstrip("+"))
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    is_structure = value[:1] + value[-1:] in ("{}", "[]")
    return bool(declared and declared.as_typed) and not (
        is_quoted or is_structure or value == "null"
    )


def _for_hydra(key: str, value: str) -> str:
    name = key.lstrip("+~")
    is_inside_a_setting = any(name.startswith(f"{known}.") for known in _SETTINGS)
    if name not in _SETTINGS and name not in _GROUPS and not is_inside_a_setting:
        raise UserError(f"There is no setting '{name}'. {_suggest_key(name)}")
    if _is_taken_as_typed(key, value):
        return f"{key}={_quote(value)}"
    return f"++{name}={value}" if is_inside_a_setting else f"{key}={value}"


def _suggest_key(name: str) -> str:
    in_a_section = [key for key in _SETTINGS if key.endswith(f".{name}")]
    if in_a_section:
        return f"Did you mean {' or '.join(in_a_section)}?"
    return suggest(name, _SETTINGS)


def _quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        choices = f" Choose from {', '.join(error.options)}." if error.options else ""
        raise UserError(f"There is no config '{error.missing_cfg_file}'.{choices}") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError) as error:
        cause: Any = error
        while not isinstance(cause, OmegaConfBaseException) and cause.__context__:
            cause = cause.__context__
        key = getattr(cause, "full_key", None)
        if key and isinstance(cause, ConfigKeyError | ConfigAttributeError):
            raise UserError(f"There is no setting '{key}'. {_suggest_key(key)}") from error
        if key:
            raise UserError(f"{key} is not valid: {str(cause).splitlines()[0]}") from error
        if "Ambiguous value" in str(error):
            raise UserError(
                f"{str(error).splitlines()[0]}. For a sweep, add --multirun."
            ) from error
        raise UserError(f"The settings could not be read: {error}") from error
