"""A copy of a run's code that later edits and upgrades cannot reach."""

import hashlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from ...common.errors import UserError

PACKAGES = ("common", "data", "models", "parallel", "recipes", "scripts", "trainer")
OWN = "own-code"  # the user's model file, and what it can import from beside it
INSTALLED = Path(__file__).parents[2]


def freeze_code(store: Path, implementation: str) -> Path:
    """A folder for PYTHONPATH. It is named after its content, so like submissions share it."""
    files = {Path("myelin/__init__.py"): b""}  # or Python would merge it with the installed code
    for package in PACKAGES:
        files |= _read(INSTALLED / package, Path("myelin", package))
    if (own := implementation.rpartition(":")[0]).endswith(".py"):
        files |= _read(Path(own).expanduser().resolve().parent, Path(OWN))

    frozen = store / hashlib.sha256(repr(files).encode()).hexdigest()[:16]
    if frozen.exists():
        return frozen
    draft = store / f".{uuid.uuid4().hex}"
    try:
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        draft.rename(frozen)
    except OSError as error:
        if not frozen.exists():  # else another submission was quicker
            raise UserError(f"The code cannot be copied: {error}. Check MYELIN_CACHE.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return frozen


def _read(folder: Path, name: Path) -> Iterator[tuple[Path, bytes]]:
    """Modules and packages only: a corpus or a virtual environment may lie beside them."""
    for module in sorted(folder.glob("[!.]*.py")):
        yield name / module.name, module.read_bytes()
    for marker in sorted(folder.glob("*/__init__.py")):
        yield from _read(marker.parent, name / marker.parent.name)
