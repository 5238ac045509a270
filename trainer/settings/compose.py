"""From a recipe and overrides to a checked `Config`, through Hydra."""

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
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from ...common.errors import UserError
from ...models.config import brings_shape
from ..config import Config
from .overrides import for_hydra, no_such_setting, quote, setting_of, split, swept_values
from .recipes import SHIPPED, stated_settings


def _scratch_or_pretrained(from_scratch: Any, for_pretrained: Any, *, _root_: Any) -> Any:
    """For a recipe's value that would harm published weights, whoever then names some."""
    return for_pretrained if brings_shape(_root_.model.pretrained) else from_scratch


ConfigStore.instance().store(name="schema", node=Config)
OmegaConf.register_new_resolver("stdlib", lambda: sysconfig.get_path("stdlib"), replace=True)
OmegaConf.register_new_resolver("recipes", lambda: str(SHIPPED), replace=True)
OmegaConf.register_new_resolver("scratch_or_pretrained", _scratch_or_pretrained, replace=True)


def compose(overrides: Sequence[str], config_dir: str | None = None) -> Config:
    """`config_dir` holds the user's own recipes, as `recipe/NAME.yaml`."""
    typed = dict(map(split, overrides))
    recipe = typed.pop("recipe", "tiny")
    words = [f"recipe@_global_={quote(recipe)}", *itertools.starmap(for_hydra, typed.items())]
    if config_dir:
        words.append(f"hydra.searchpath=[{quote(f'file://{Path(config_dir).resolve()}')}]")
    with (
        _explained(),
        warnings.catch_warnings(action="ignore"),
        hydra.initialize_config_module("myelin.recipes", version_base="1.3"),
    ):
        layers = [*stated_settings(recipe, config_dir), set(map(setting_of, typed))]
        composed = hydra.compose("config", words)
        composed.recipe = recipe
        _settle_rivals(composed, {key: i for i, keys in enumerate(layers, 1) for key in keys})
        return _completed(composed)


def _settle_rivals(composed: Any, stated_in: dict[Any, int]) -> None:
    """Of two settings that answer one question, the one stated later is never ignored."""

    def follows(later: str, earlier: str) -> bool:
        return stated_in.get(later, 0) > stated_in.get(earlier, 0) > 0

    if follows("train.steps", "train.epochs"):
        composed.train.epochs = None
    if brings_shape(composed.model.pretrained):
        if follows("model.pretrained", "data.tokenizer"):
            composed.data.tokenizer = None
        if composed.model.config and not follows("model.pretrained", "model.config"):
            raise UserError(
                "model.pretrained brings its own shape. Leave out model.config, or set "
                "model.pretrained=null."
            )


def sweep(overrides: Sequence[str]) -> list[list[str]]:
    """The overrides of each point of a `--multirun`."""
    with _explained():
        return [list(point) for point in itertools.product(*map(swept_values, overrides))]


def to_yaml(config: Config) -> str:
    """What `load` reads back. Text that looks like an interpolation stays text."""
    return yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True, width=1000)


def load(path: Path) -> Config:
    """A config as `to_yaml` wrote it, such as a run folder's `config.yaml`."""
    with _explained():
        saved = _escaped(yaml.safe_load(path.read_bytes()))
        return _completed(OmegaConf.merge(OmegaConf.structured(Config), saved))


def _completed(composed: Any) -> Config:
    config: Any = OmegaConf.to_object(composed)
    config.complete()
    return config


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        choices = f" Choose from {', '.join(error.options)}." if error.options else ""
        corpus = " A corpus goes in data.path." if "synthetic" in choices else ""
        message = f"There is no config '{error.missing_cfg_file}'.{choices}{corpus}"
        raise UserError(message) from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, UnicodeError) as error:
        cause: Any = error
        while not isinstance(cause, OmegaConfBaseException) and cause.__context__:
            cause = cause.__context__
        key = getattr(cause, "full_key", None)
        if key and isinstance(cause, ConfigKeyError | ConfigAttributeError):
            message = no_such_setting(key)
        elif key:
            message = f"{key} is not valid: {str(cause).splitlines()[0]}"
        elif "Ambiguous value" in str(error):
            message = f"{str(error).splitlines()[0]}. For a sweep, add --multirun."
        else:
            message = f"The settings could not be read: {error}"
        raise UserError(message) from error
