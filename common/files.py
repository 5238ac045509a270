"""File writes that a crash cannot leave half done."""

import os
import uuid
from pathlib import Path


def cache_root() -> Path:
    """For token stores and compiled graphs. The nodes of a cluster share it."""
    return Path(os.environ.get("MYELIN_CACHE") or "~/.cache/myelin").expanduser().absolute()


def write_atomically(path: Path, text: str) -> None:
    """Readers see the old content or the new, never a part."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
