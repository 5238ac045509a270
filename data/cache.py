"""The folder that holds tokens between runs. Any number of processes and hosts may share it."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..common.errors import UserError
from ..common.files import cache_root, write_atomically

FORMAT = 1


def cache_folder(name: str) -> Path:
    with writing():
        (folder := cache_root() / name).mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"The token cache cannot be written: {error}. Make room, or point MYELIN_CACHE at "
            "another folder. The work done so far is kept."
        ) from error


def key_of(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


@contextmanager
def claim(path: Path, wait: bool = False) -> Iterator[bool]:
    """Yields whether `path` is this process's to write. The system frees it if the holder dies."""
    lock = FileLock(f"{path}.lock", poll_interval=0.25)
    with suppress(Timeout):
        lock.acquire(blocking=wait)
    try:
        yield lock.is_locked
    finally:
        lock.release()


def read_note(path: Path) -> dict[str, Any] | None:
    try:
        note = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise UserError(f"{path} is damaged. Delete it, and it will be made again.") from error
    if note.pop("format") > FORMAT:
        raise UserError(
            f"{path} was written by a newer Myelin. Upgrade, or point MYELIN_CACHE elsewhere."
        )
    return note


def write_note(path: Path, note: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"format": FORMAT, **note}))
