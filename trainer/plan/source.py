"""Finds the line of a model or of Myelin that is responsible for what torch is doing."""

import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

import torch
from torch._guards import TracingContext

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_MACHINERY = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/", "<")
_FRAME = re.compile(r'File "(.+)", line (\d+)')


def current_source() -> str:
    frames = traceback.walk_stack(None)
    running = reversed([(frame.f_code.co_filename, line) for frame, line in frames])
    compiling = TracingContext.extract_stack()
    return _innermost([*running, *((frame.filename, frame.lineno) for frame in compiling)])


def source_in(stack_trace: str) -> str:
    """From the text of a traceback, which is how a graph's nodes remember their origin."""
    return _innermost(_FRAME.findall(stack_trace))


def source_of(error: BaseException) -> str:
    frames = [*traceback.extract_tb(error.__traceback__), *getattr(error, "real_stack", ())]
    return _innermost((frame.filename, frame.lineno) for frame in frames)


def _innermost(frames: Iterable[tuple[str, object]]) -> str:
    own = [f"{file}:{line}" for file, line in frames if not _is_machinery(file)]
    return own[-1] if own else ""


def _is_machinery(file: str) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return is_standard or file.startswith(_MACHINERY)
