"""A copy of a run's code that later edits and upgrades cannot reach."""

import shutil
from pathlib import Path

from ...common.errors import UserError

PACKAGES = ("common", "data", "models", "parallel", "recipes", "scripts", "trainer")
OWN = "own-code"  # the user's model file, and what it can import from beside it
INSTALLED = Path(__file__).parents[2]


def freeze_code(frozen: Path, implementation: str) -> None:
    """Makes `frozen` a new folder for PYTHONPATH."""
    try:
        for package in PACKAGES:
            _copy(INSTALLED / package, frozen / "myelin" / package)
        (frozen / "myelin/__init__.py").touch()  # or Python would merge it with the installed code
        if (own := implementation.rpartition(":")[0]).endswith(".py"):
            _copy(Path(own).expanduser().resolve().parent, frozen / OWN)
    except OSError as error:
        raise UserError(f"The code cannot be copied: {error}. Check MYELIN_CACHE.") from error


def _copy(folder: Path, copy: Path) -> None:
    """Modules and packages only: a corpus or a virtual environment may lie beside them."""
    copy.mkdir(parents=True)
    for module in folder.glob("[!.]*.py"):
        shutil.copyfile(module, copy / module.name)
    for marker in folder.glob("*/__init__.py"):
        _copy(marker.parent, copy / marker.parent.name)
