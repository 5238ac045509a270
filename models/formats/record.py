"""A run folder's `model.json`: what it takes to build the run's model again, from anywhere."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...common.errors import UserError
from ...common.files import write_atomically
from .hub import read_json

_FILE = "model.json"
_FORMAT = 1


@dataclass(frozen=True)
class Blueprint:
    fields: dict[str, Any]  # of a `config.json`, or the arguments of a user's class
    implementation: str  # native, transformers, or `FILE_OR_MODULE:CLASS`


@dataclass(frozen=True)
class Record:
    blueprint: Blueprint
    precision: str
    pretrained: str | None  # a folder's path is absolute
    frozen_sample: list[float]  # of the weights that checkpoints leave out, to notice a change

    def write(self, folder: Path) -> None:
        write_atomically(folder / _FILE, json.dumps({"format": _FORMAT} | asdict(self), indent=2))


def read_record(folder: str | Path) -> Record | None:
    """None unless `folder` is a run's, or one of its checkpoints."""
    folder = Path(folder).expanduser()
    if not ((folder / _FILE).is_file() and (folder / "config.yaml").is_file()):
        return None
    saved = read_json(folder / _FILE)
    try:
        if saved.pop("format") > _FORMAT:
            raise UserError(f"{folder} was written by a newer Myelin. Upgrade to open it.")
        return Record(Blueprint(**saved.pop("blueprint")), **saved)
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder / _FILE} could not be read: {error}") from error
