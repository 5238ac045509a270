"""The folder of a run: its settings, and how it ended."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import UserError
from ..common.files import write_atomically
from .compose import load, to_yaml
from .config import Config
from .world import World


@dataclass
class Outcome:
    """Written to `status.json`. `state` is running, finished, stopped, mistake or crashed."""

    state: str = "running"
    step: int = 0
    reason: str = ""


@contextmanager
def open_run_folder(config: Config, world: World) -> Iterator[Outcome]:
    folder, outcome = config.run_dir, Outcome()
    world.on_main(lambda: _claim(folder, config))

    def record() -> None:
        if world.is_main:
            write_atomically(folder / "status.json", json.dumps({"format": 1, **vars(outcome)}))

    record()
    try:
        yield outcome
    except BaseException as error:
        outcome.state = "mistake" if isinstance(error, UserError) else "crashed"
        outcome.reason = str(error)
        raise
    finally:
        record()


def _claim(folder: Path, config: Config) -> None:
    if any(folder.glob("checkpoints/step-*")):
        saved, given = load(folder / "config.yaml").experiment(), config.experiment()
        if changed := sorted(key for key in saved | given if saved.get(key) != given.get(key)):
            raise UserError(
                f"run.dir={folder} holds a run with another {', '.join(changed)}. "
                "Use its settings to resume it, or choose another run.dir."
            )
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "config.yaml", to_yaml(config))
