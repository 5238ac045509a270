"""How a process ends: a user's mistake is shown once, last, and without a traceback."""

import io
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from ...common.errors import UserError
from .status import record_early_mistake

ERROR_FILE = "TORCHELASTIC_ERROR_FILE"  # <attempt>/<local rank>/error.json, set by the launcher
MISTAKE = 2  # the exit code
_PREFIX = "myelin: error: "


@contextmanager
def reporting_mistakes() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path or a sample may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except UserError as error:
        record_early_mistake(error)
        if os.environ.get(ERROR_FILE):
            _hand_to_launcher(str(error), Path(os.environ[ERROR_FILE]))
        else:
            show_mistake(error)
        exit_now(MISTAKE)
    except KeyboardInterrupt:
        exit_now(130)
    except Exception as error:  # a normal shutdown would wait for threads that wait for other ranks
        sys.excepthook(type(error), error, error.__traceback__)
        exit_now(1)


def show_mistake(error: UserError) -> None:
    print(f"{_PREFIX}{error}", file=sys.stderr)


def _hand_to_launcher(message: str, error_file: Path) -> None:
    """torchrun ends its report with the first failed rank's error file, so ours goes there."""
    try:
        (error_file.parents[1] / "reported").touch(exist_ok=False)
    except FileExistsError:
        time.sleep(30)  # the launcher ends this rank once the reporting one has exited
        return
    report = {"message": f"\n\n{_PREFIX}{message}\n", "timestamp": int(time.time()) - 1}
    error_file.write_text(json.dumps(report))


def reported_mistake(error_file: Path) -> UserError | None:
    if not error_file.exists():
        return None
    return UserError(json.loads(error_file.read_text())["message"].strip().removeprefix(_PREFIX))


def exit_now(code: int) -> NoReturn:
    """Skips the interpreter's shutdown, during which gloo's threads can abort the process."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):  # Ctrl-C also ends the `tee` that we write to
            stream.flush()
    os._exit(code)
