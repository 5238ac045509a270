"""Builds a user's own class, named as `FILE.py:CLASS` or `MODULE:CLASS`."""

import importlib
import inspect
import os
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from ..common.errors import UserError
from .base import Model
from .wrapped import PREFIX, Wrapped


def build_own(reference: str, fields: Mapping[str, Any]) -> Model:
    """The class gets `fields` as arguments; `vocab_size` and `seq_len` only if it names them."""
    own_class = _import(reference)
    signature = inspect.signature(own_class)
    unasked = {"vocab_size", "seq_len"} - signature.parameters.keys()
    arguments = {name: value for name, value in fields.items() if name not in unasked}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(f"model.config does not suit {reference}: {error}.") from error
    if not issubclass(own_class, Model):
        construct = partial(own_class, **arguments)
        model = Wrapped(construct, fields["vocab_size"], longest=arguments.get("seq_len"))
    else:
        model = own_class(**arguments)
        model.description = getattr(model, "description", own_class.__name__)
        model.vocab_size = model.vocab_size or fields["vocab_size"]
    for name, part in model.named_modules():
        if getattr(part, "track_running_stats", False):
            raise UserError(
                f"{reference} keeps running statistics in {name.removeprefix(PREFIX)}. They would "
                "differ between ranks, and no checkpoint holds them. Use LayerNorm or RMSNorm."
            )
    return model


def absolute(reference: str) -> str:
    place, _, name = reference.rpartition(":")
    return f"{Path(place).expanduser().resolve()}:{name}" if place.endswith(".py") else reference


def _import(reference: str) -> type[nn.Module]:
    place, _, name = reference.rpartition(":")
    file = Path(place) if place.endswith(".py") else None
    if file and (frozen := os.environ.get("MYELIN_OWN_CODE")):  # `myelin submit`'s copy
        file = Path(frozen, file.name)
    if file:
        if not file.is_file():
            raise UserError(f"model.implementation: there is no file {file}.")
        if str(file.parent) not in sys.path:  # as for a script, so that it can import its siblings
            sys.path.insert(0, str(file.parent))
    try:
        module = importlib.import_module(file.stem if file else place)
    except ModuleNotFoundError as error:
        raise UserError(f"model.implementation={reference} cannot be imported: {error}.") from error
    if file and getattr(module, "__file__", None) != str(file):
        raise UserError(f"{file} has the name of a module that is already in use. Rename it.")
    found = getattr(module, name, None)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise UserError(f"model.implementation: {place} has no nn.Module class '{name}'.")
    return found
