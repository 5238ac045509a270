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
from ..reporting.records import METRICS
from ..settings.compose import load, to_yaml
from ..world import World
from .status import FORMAT, STATUS, Status, read_status
from .stop import STOP
from .watchdog import STACKS

# Whether these may change is for a checkpoint to say: a run can be extended, and a corpus moved.
LENGTH, DATA_PATHS = ("train.steps", "train.epochs"), ("data.path", "data.eval_path")
_TOKENIZER, _LOCK = "tokenizer", ".lock"
_REPLACED = (CONFIG, MODEL, METRICS, STATUS, STOP, _TOKENIZER)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class RunFolder:
    def __init__(self, config: Config, world: World) -> None:
        self.config, self.world, self.path, self.status = config, world, config.run_dir, Status()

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
            world.on_all(lambda: _check_shared(folder.path, world))
            yield folder
            if world.is_main:
                folder.record()
        except KeyboardInterrupt:
            folder.record_failure("SIGINT", "stopped")
            raise
        except BaseException as error:
            if isinstance(error, OSError) and error.errno in _DISK_FULL:
                error = UserError(
                    f"There is no room left for run.dir={folder.path} ({error.strerror}). Its "
                    "checkpoints are unharmed. Free some space, and the same command resumes it."
                )
            if isinstance(error, UserError):
                folder.record_failure(str(error), "mistake")
            else:
                folder.record_failure(f"on rank {world.rank}: {error!r}")
            raise error


def check_run_folder(config: Config, length_is_known: bool = True) -> None:
    """Refuses a folder in which this run would replace anything but its own unsaved steps."""
    folder, saved = config.run_dir, None
    with _explaining_no_access(folder):
        has_checkpoints, status = bool(saved_checkpoints(folder)), read_status(folder / STATUS)
        present = [name for name in _REPLACED if _has_content(folder / name)]
    is_ours = status.keys() >= {"format", "state"}
    if is_ours and status["format"] != FORMAT:
        raise UserError(f"run.dir={folder} is from a newer Myelin. Upgrade to go on with it.")
    if (lost := status.get("saved_step")) and not has_checkpoints:
        raise UserError(
            f"run.dir={folder} had a checkpoint of step {lost:,}, and now has none. Put it back in "
            "checkpoints/ to resume, or remove the folder to start afresh."
        )
    if not (has_checkpoints or METRICS in present or (present and not is_ours)):
        return
    with suppress(Exception):  # it may be any file of that name
        saved = load(folder / CONFIG)
    if saved:
        free = LENGTH + DATA_PATHS if has_checkpoints else () if length_is_known else LENGTH
        check_same_run(saved, config, but_for=free)
    elif not has_checkpoints:  # each has a copy, which is compared when it is restored
        raise UserError(
            f"run.dir={folder} holds {', '.join(present)}, but is not a Myelin run's folder. "
            "Choose another run.dir."
        )


def _has_content(path: Path) -> bool:
    return path.is_dir() or (path.exists() and path.stat().st_size > 0)


def check_same_run(saved: Config, given: Config, but_for: Collection[str]) -> None:
    if changes := changed_settings(saved, given, but_for):
        raise UserError(
            f"run.dir={given.run_dir} holds a run with other settings: {'; '.join(changes)}. "
            "Use its settings to resume it, or choose another run.dir."
        )


def changed_settings(saved: Config, given: Config, but_for: Collection[str]) -> list[str]:
    """Of those that define a run, each as "KEY was X, and is now Y"."""
    before, after = saved.experiment(), given.experiment()
    was, now = ({key: value for key, _, value in walk(config)} for config in (saved, given))
    keys = (key for key in sorted(was) if key not in but_for and before.get(key) != after.get(key))
    return [change for key in keys for change in _changes(key, was[key], now[key])]


def _changes(key: str, was: object, now: object) -> Iterator[str]:
    if isinstance(was, dict) and isinstance(now, dict):
        for name in was | now:
            yield from _changes(f"{key}.{name}", was.get(name), now.get(name))
    elif was != now:
        yield f"{key} was {was}, and is now {now}"


def _lock(folder: Path, held: ExitStack) -> None:
    """The kernel's lock ends with its process, so a killed job leaves nothing to clean up."""
    file = held.enter_context((folder / _LOCK).open("a+"))
    # A job that was just killed holds its lock a moment longer, and a requeued job's dead node
    # until the file server has given up on it.
    for _ in _attempts(900 if os.environ.get("SLURM_RESTART_COUNT") else 2):
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            continue
        except OSError as error:
            log.warning(f"{folder} has no file locks ({error}): start only one job in it.")
        file.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", end="", file=file, flush=True)
        return
    raise UserError(
        f"run.dir={folder} is in use by a live job ({(folder / _LOCK).read_text()}). Wait for it, "
        f"stop it with `touch {folder / STOP}`, or choose another run.dir."
    )


def _check_shared(folder: Path, world: World) -> None:
    # Network file systems can take a while to show one node's new file to another.
    if not any((folder / _LOCK).exists() for _ in _attempts(60)):
        raise UserError(
            f"Rank {world.rank} on {socket.gethostname()} does not see run.dir={folder}. "
            "Put it on a file system that all nodes share."
        )


def _attempts(seconds: int) -> Iterator[None]:
    for _ in range(seconds * 5):
        yield
        time.sleep(0.2)


@contextmanager
def _explaining_no_access(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"run.dir={folder} cannot be written: {error}. Choose another run.dir."
        ) from error
