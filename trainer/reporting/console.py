"""What a person sees: a progress bar on a terminal, plain lines anywhere else.

Any package speaks through `logging.getLogger("myelin")`. Rank 0 shows it and keeps a copy.
"""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from .records import Metrics

log = logging.getLogger("myelin")


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # Ctrl-C also ends a `tee` that we write to, and the run must save
            print(prefix + record.getMessage(), flush=True)  # rich moves it above a live bar


def open_console(is_main: bool) -> None:
    log.propagate = False
    log.setLevel(logging.INFO)
    log.handlers = [_Printer() if is_main else logging.NullHandler()]


def copy_console_to(file: Path) -> None:
    file.parent.mkdir(exist_ok=True)
    handler = logging.FileHandler(file, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log.addHandler(handler)


def show_table(rows: Mapping[str, str]) -> None:
    width = max(map(len, rows))
    log.info("\n".join(["", *(f"  {name:<{width}}  {text}" for name, text in rows.items()), ""]))


def show_metrics(metrics: Metrics, steps: int) -> None:
    parts = [
        f"step {metrics['step']:>{len(str(steps))}}/{steps}",
        f"loss {metrics['loss']:.4f}",
        f"grad {metrics['grad_norm']:.2f}",
        f"lr {metrics['lr']:.2e}",
        f"{rate(metrics['steps_per_s'])} steps/s",
        f"{metrics['tokens_per_s']:,.0f} tokens/s",
        *([f"MFU {metrics['mfu']:.1%}"] if metrics["mfu"] is not None else []),
        f"{metrics['memory_gib']:.1f} GiB",
    ]
    log.info("  ".join(parts))


def rate(per_second: float) -> str:
    return f"{per_second:,.1f}" if per_second >= 10 else f"{per_second:.3g}"


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else str(timedelta(seconds=round(seconds)))


def count(number: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if number >= size:
            return f"{number / size:.2f}{suffix}"
    return f"{number:,.0f}"


@contextmanager
def progress_bar(done: int, total: int, is_main: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each step that is done."""
    if not (is_main and sys.stdout.isatty()):
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console

    columns = [
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        "ETA",
        progress.TimeRemainingColumn(),
    ]
    console = Console(soft_wrap=True)
    with progress.Progress(
        *columns, console=console, transient=True, refresh_per_second=2, speed_estimate_period=600
    ) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda step: bar.update(task, completed=step)
