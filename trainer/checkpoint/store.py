"""Saves checkpoints in the background, publishes each once it is whole, and prunes old ones."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from threading import Thread
from typing import Any

from ...parallel.shards import Shard
from ..backends.base import COLLECTIVE_TIMEOUT, Backend
from ..config import Config
from ..settings.compose import to_yaml
from ..world import World
from .format import (
    CONFIG,
    DCP_METADATA,
    INDEX,
    KEEP,
    MANIFEST,
    MODEL,
    Checksum,
    Manifest,
    data_file,
    saved_checkpoints,
)
from .generators import generator_state
from .writer import Snapshot, dcp_metadata

_CRASH_GRACE_SECONDS = 60  # for a save that was under way when training failed


class Checkpoints:
    """All ranks make the same calls. An error of a save is raised by the next `save` or `wait`."""

    def __init__(
        self,
        config: Config,
        fingerprint: str,
        state: Callable[[], Mapping[str, Shard]],
        backend: Backend,
        world: World,
    ) -> None:
        self.config, self.fingerprint, self.state = config, fingerprint, state
        self.backend, self.world = backend, world
        self.folder = config.run_dir / "checkpoints"
        # Called on rank 0's writer thread after each new checkpoint, before old ones are pruned.
        self.on_publish: list[Callable[[], object]] = []
        self.error: BaseException | None = None
        self._snapshot: Snapshot | None = None
        self._thread: Thread | None = None
        self._metadata = b""

    @property
    def is_in_use(self) -> bool:
        return self._thread is not None

    def prepare(self) -> Snapshot:
        """Does ahead of time what would slow the first save, and finds too little memory early."""
        if not self._snapshot:
            self._writers = self.world.for_another_thread(COLLECTIVE_TIMEOUT)
            self._draft = self.world.on_main(self._start_drafts)
            self._snapshot = Snapshot(self._whole_state(), self.world, self.backend.pins_memory)
        return self._snapshot

    def save(self, step: int, milestone: bool = False) -> None:
        """Returns once the state is copied to the host."""
        self.wait()
        snapshot = self.prepare()
        snapshot.take(self._whole_state())
        self.backend.synchronize()
        job = snapshot, step, milestone
        self._thread = Thread(target=self._write, args=job, name="checkpoint", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Returns once every save so far is published."""
        if self._thread:
            self._thread.join()
        if self.error:
            raise self.error

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Lets the last save finish, even if training fails."""
        try:
            yield
        except Exception:
            if self._thread:
                self._thread.join(_CRASH_GRACE_SECONDS)
            raise

    def _whole_state(self) -> dict[str, Shard]:
        return {**self.state(), **generator_state(self.backend, self.world)}

    def _start_drafts(self) -> Path:
        import_module("torch.distributed.checkpoint")  # here, where it races with no other import
        for leftover in [*self.folder.glob(".draft-*"), *self.folder.glob(".pruned-*")]:
            shutil.rmtree(leftover, ignore_errors=True)
        # Its own name, so that a straggler of a killed job cannot write into it.
        return self.folder / f".draft-{uuid.uuid4().hex}"

    def _write(self, snapshot: Snapshot, step: int, milestone: bool) -> None:
        def conclude(lines: list[Any]) -> list[OSError | None]:
            """On rank 0, once all have written. Tells each rank what failed, if anything did."""
            failures = (line for line in lines if isinstance(line, OSError))
            if error := next(failures, None) or _attempt(self._publish, step, milestone, lines):
                shutil.rmtree(self._draft, ignore_errors=True)
            return [error] * len(lines)

        try:
            line = _attempt(snapshot.write, self._draft / data_file(self.world.rank))
            self.error = self._writers.ask_main(line, conclude)
        except BaseException as error:
            self.error = error

    def _publish(self, step: int, milestone: bool, lines: list[bytes]) -> None:
        index = b"".join(lines)
        # Chunks lie in the same places in every save, and rebuilding this would hog the GIL.
        self._metadata = self._metadata or dcp_metadata(index)
        files = {INDEX: index, DCP_METADATA: self._metadata, CONFIG: to_yaml(self.config).encode()}
        if (model := self.config.run_dir / MODEL).exists():
            files[MODEL] = model.read_bytes()
        checksums = {name: Checksum(content).hexdigest() for name, content in files.items()}
        files[MANIFEST] = Manifest(step, self.fingerprint, checksums).encode()
        for name, content in (files | ({KEEP: b""} if milestone else {})).items():
            (self._draft / name).write_bytes(content)
            _sync(self._draft / name)
        _sync(self._draft)
        self._draft.rename(self.folder / f"step-{step}")
        _sync(self.folder)
        for hook in self.on_publish:
            hook()
        self._prune()

    def _prune(self) -> None:
        saved = list(saved_checkpoints(self.config.run_dir).values())
        for old in saved[: -self.config.checkpoint.keep]:
            if not (old / KEEP).exists() and not old.is_symlink():
                # Renamed first, so that a kill leaves no half of a checkpoint under its name.
                pruned = old.rename(old.with_name(f".pruned-{uuid.uuid4().hex}"))
                shutil.rmtree(pruned, ignore_errors=True)


def _attempt(action: Callable[..., Any], *arguments: Any) -> Any:
    """Returns an `OSError` in place of the result, because the other ranks wait for one."""
    try:
        return action(*arguments)
    except OSError as error:
        return error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
