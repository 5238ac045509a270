"""The folder of a run: one experiment, one live job at a time, and a record of how it ended."""

import errno
import fcntl
import os
import shutil
import socket
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ...common.errors import UserError
from ...common.files import write_atomically
from ...common.settings import walk
from ...data.tokenizer import Tokenizer
from ..checkpoint.format import CONFIG, MODEL, saved_checkpoints
from ..config import Config
from ..reporting.console import log
from ..settings.compose import load, to_yaml
from ..world import World
from .status import STATUS, Status, read_status
from .stop import STOP
from .watchdog import STACKS

# Whether these may change is for a checkpoint to say: a run can be extended, and a corpus moved.
LENGTH, DATA_PATHS = ("train.steps", "train.epochs"), ("data.path", "data.eval_path")
_METRICS, _TOKENIZER = "metrics.jsonl", "tokenizer"
_REPLACED = (CONFIG, MODEL, _METRICS, _TOKENIZER)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LOCK_SECONDS = 2  # a job that was just killed holds its lock a moment longer


class RunFolder:
    def __init__(self, config: Config, world: World) -> None:
        self.config, self.world, self.path = config, world, config.run_dir
        self.status = Status()

    def begin(self, step: int, tokenizer: Tokenizer | None, chat_template: str | None) -> None:
        """Call once nothing can refuse the run any more. It goes on after `step`."""
        self.status.step = self.status.resumed_from = step
        if not self.world.is_main:
            return
        write_atomically(self.path / CONFIG, to_yaml(self.config))
        copy = self.path / _TOKENIZER
        source = tokenizer and tokenizer.folder
        if not step and not (source and source.resolve().is_relative_to(copy.resolve())):
            shutil.rmtree(copy, ignore_errors=True)  # of an attempt that may have used another
        if tokenizer:
            tokenizer.save(copy, chat_template)
        self.record()

    def record(self, afresh: bool = False) -> None:
        self.status.saved_step = max(saved_checkpoints(self.path), default=0)
        self.status.write(self.path, afresh)

    def record_failure(self, reason: str, state: str = "crashed") -> None:
        """On any rank, since rank 0 may be dead or waiting."""
        self.status.state, self.status.reason = state, reason
        with suppress(OSError):  # the disk may be the failure
            self.record()

    def _claim(self, held: ExitStack) -> Status:
        with _explaining_no_access(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            _lock(self.path, held)
            check_run_folder(self.config)
            (self.path / STOP).unlink(missing_ok=True)
            shutil.rmtree(self.path / STACKS, ignore_errors=True)
            self.status.resumed_from = max(saved_checkpoints(self.path), default=0)
            self.record(afresh=True)
        return self.status


@contextmanager
def open_run_folder(config: Config, world: World) -> Iterator[RunFolder]:
    folder = RunFolder(config, world)
    with ExitStack() as held:
        folder.status = world.on_main(lambda: folder._claim(held))
        try:
            with _explaining_a_full_disk(folder.path):
                world.on_all(lambda: _check_shared(folder.path, world))
                yield folder
                if world.is_main:
                    folder.record()
        except UserError as error:
            folder.record_failure(str(error), "mistake")
            raise
        except KeyboardInterrupt:
            folder.record_failure("SIGINT", "stopped")
            raise
        except BaseException as error:
            folder.record_failure(f"on rank {world.rank}: {error!r}")
            raise


def check_run_folder(config: Config, length_is_known: bool = True) -> None:
    """Refuses a folder in which this run would replace anything but its own unsaved steps."""
    folder = config.run_dir
    with _explaining_no_access(folder):
        has_checkpoints, status = bool(saved_checkpoints(folder)), read_status(folder / STATUS)
        present = [name for name in _REPLACED if (folder / name).exists()]
        has_metrics = _METRICS in present and (folder / _METRICS).stat().st_size > 0
    if (lost := status.get("saved_step")) and not has_checkpoints:
        raise UserError(
            f"run.dir={folder} had a checkpoint of step {lost:,}, and now has none. Put it back in "
            "checkpoints/ to resume, or remove the folder to start afresh."
        )
    if has_checkpoints:
        with suppress(_NoRun):  # each checkpoint has a copy, which is compared when it is restored
            check_same_run(_saved_config(folder, present), config, but_for=LENGTH + DATA_PATHS)
    elif has_metrics or (present and "state" not in status):
        check_same_run(_saved_config(folder, present), config, () if length_is_known else LENGTH)


class _NoRun(UserError):
    """The folder has no settings that we can read."""


def _saved_config(folder: Path, present: list[str]) -> Config:
    try:
        return load(folder / CONFIG)
    except Exception as error:  # it may be any file of that name
        raise _NoRun(
            f"run.dir={folder} holds {', '.join(present)}, but is not a Myelin run's folder. "
            "Choose another run.dir."
        ) from error


def check_same_run(saved: Config, given: Config, but_for: Collection[str]) -> None:
    before, after = saved.experiment(), given.experiment()
    was, now = ({key: value for key, _, value in walk(config)} for config in (saved, given))
    changes = [
        change
        for key in sorted((before | after).keys() - set(but_for))
        if before.get(key) != after.get(key)
        for change in _changes(key, was[key], now[key])
    ]
    if changes:
        raise UserError(
            f"run.dir={given.run_dir} holds a run with other settings: {'; '.join(changes)}. "
            "Use its settings to resume it, or choose another run.dir."
        )


def _changes(key: str, was: object, now: object) -> Iterator[str]:
    if isinstance(was, dict) and isinstance(now, dict):
        for name in was | now:
            yield from _changes(f"{key}.{name}", was.get(name), now.get(name))
    elif was != now:
        yield f"{key} was {was}, and is now {now}"


def _lock(folder: Path, held: ExitStack) -> None:
    """The kernel's lock ends with its process, so a killed job leaves nothing to clean up."""
    file = held.enter_context((folder / ".lock").open("a+"))
    # A requeued job's dead node keeps its lock until the file server has given up on it.
    seconds = 900 if os.environ.get("SLURM_RESTART_COUNT") else _LOCK_SECONDS
    deadline = time.monotonic() + seconds
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                file.seek(0)
                raise UserError(
                    f"run.dir={folder} is in use by a live job ({file.read()}). Wait for it, stop "
                    f"it with `touch {folder / STOP}`, or choose another run.dir."
                ) from None
            time.sleep(0.1)
        except OSError as error:
            log.warning(f"{folder} has no file locks ({error}): start only one job in it.")
            break
    file.truncate(0)
    file.write(f"process {os.getpid()} on {socket.gethostname()}")
    file.flush()


def _check_shared(folder: Path, world: World) -> None:
    # Network file systems can take a while to show one node's new file to another.
    deadline = time.monotonic() + 60
    while not (folder / ".lock").exists():
        if time.monotonic() > deadline:
            raise UserError(
                f"Rank {world.rank} on {socket.gethostname()} does not see run.dir={folder}. "
                "Put it on a file system that all nodes share."
            )
        time.sleep(1)


@contextmanager
def _explaining_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL:
            raise
        raise UserError(
            f"There is no room left for run.dir={folder} ({error.strerror}). Its checkpoints are "
            "unharmed. Free some space, and the same command resumes the run."
        ) from error


@contextmanager
def _explaining_no_access(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"run.dir={folder} cannot be written: {error}. Choose another run.dir."
        ) from error
