"""Keeps a copy of a run's checkpoints in S3, and brings it back when the run folder is behind.

The copy is laid out as a run folder is. A checkpoint there is whole once it has its manifest.
"""

import os
import re
import shutil
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ...common.errors import UserError
from ..config import Config
from ..control.run_folder import DATA_PATHS, LENGTH, changed_settings
from ..control.status import Status
from ..reporting.console import log
from ..settings.compose import load, to_yaml
from ..world import World
from .format import CONFIG, KEEP, MANIFEST, MODEL, Manifest, saved_checkpoints

Listing = dict[int, list[str]]  # the names of the files, by step
_HELD = ".uploading-"


@contextmanager
def mirroring(
    config: Config, fingerprint: str, status: Status, world: World
) -> Iterator[Callable[[], object]]:
    """Fetches what is newer in the mirror. Yields a function that starts to bring it up to date.

    All ranks share a download. Rank 0 uploads in the background, so S3 never holds up a step.
    """
    if not config.checkpoint.mirror:
        yield lambda: None
        return
    mirror, folder = Mirror(config, fingerprint), config.run_dir / "checkpoints"
    for step, names in world.on_main(mirror.open).items():
        log.info(f"Fetching step {step:,} from {mirror.url}.")
        draft = world.on_main(lambda: folder / f".draft-{uuid.uuid4().hex}")
        world.on_all(partial(mirror.download, step, names[world.rank :: world.size], draft))
        world.on_main(partial(draft.rename, folder / f"step-{step}"))
    thread = ThreadPoolExecutor(1, "mirror")
    updates: list[Future[bool]] = []
    yield lambda: world.is_main and updates.append(thread.submit(mirror.try_update))
    # A run that has only stopped catches up when it goes on. One that has finished never would.
    if updates and not updates[-1].result() and status.state == "finished":
        raise UserError(
            f"The run has finished, but checkpoint.mirror={mirror.url} lacks its last checkpoint. "
            "Once S3 can be reached, the same command uploads it."
        )


class _Unreachable(UserError):
    """S3 did not answer, or failed in a way that may pass."""


class Mirror:
    def __init__(self, config: Config, fingerprint: str) -> None:
        assert config.checkpoint.mirror
        self.config, self.fingerprint, self.keep = config, fingerprint, config.checkpoint.keep
        self._has_fetched = self._has_described = False
        self.url = config.checkpoint.mirror.rstrip("/")
        self.bucket, _, self.prefix = f"{self.url}/".removeprefix("s3://").partition("/")
        try:
            import boto3
            from botocore.config import Config as ClientConfig
        except ImportError:
            raise UserError("checkpoint.mirror needs boto3. Run: pip install boto3") from None
        options = ClientConfig(max_pool_connections=32, retries={"mode": "standard"})
        with self._explained():
            self.client: Any = boto3.Session().client("s3", config=options)

    def open(self) -> Listing:
        """Checks that the mirror is this run's and takes writes. Returns what to fetch."""
        for leftover in self.config.run_dir.glob(f"checkpoints/{_HELD}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        newest = max(saved_checkpoints(self.config.run_dir), default=0)
        try:
            with self._explained():
                remote = self._list()
                self._write(self.prefix + CONFIG, to_yaml(self.config).encode())
        except _Unreachable as error:
            if not newest:  # the mirror may hold the only copy of a run that is under way
                raise
            log.warning(f"{error} Going on from the run folder.")
            return {}
        self._has_fetched = True
        wanted = _whole(remote)[-self.keep :]  # the newest may prove damaged
        return {step: remote[step] for step in wanted if step > newest}

    def download(self, step: int, names: list[str], folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with self._explained():
            self._transfer({self._key(step, name): folder / name for name in names}, up=False)

    def try_update(self) -> bool:
        try:
            with self._explained():
                if local := saved_checkpoints(self.config.run_dir):
                    self._update(local)
        except (UserError, OSError) as error:
            log.warning(f"{error} The mirror is tried again after the next save.")
            return False
        return True

    def _update(self, local: dict[int, Path]) -> None:
        newest, remote = max(local), self._list()
        ahead = [step for step in _whole(remote) if step > newest]
        if ahead and not self._has_fetched:
            raise UserError(f"{self.url} is ahead of this job, which could not reach it at first.")
        for step in ahead:  # the run has gone back, and must not be fetched forward again
            self._write(self._key(step, f"{MANIFEST}.set-aside"), self._read(step, MANIFEST))
            self._delete(step, [MANIFEST])
        for step, folder in reversed(local.items()):
            if step == newest or (folder / KEEP).exists():
                self._upload(step, folder, remote.get(step, []))
        if not self._has_described:  # what an export needs beside the weights
            run = self.config.run_dir
            files = [*run.glob(MODEL), *run.glob("tokenizer/*")]
            self._transfer({f"{self.prefix}{f.relative_to(run)}": f for f in files}, up=True)
            self._has_described = True
        remote = self._list()
        kept = _whole(remote)[-self.keep :]
        for step, names in remote.items():
            if step < newest and step not in kept and KEEP not in names:
                self._delete(step, names)

    def _upload(self, step: int, checkpoint: Path, present: list[str]) -> None:
        manifest = (checkpoint / MANIFEST).read_bytes()
        if MANIFEST not in present or self._read(step, MANIFEST) != manifest:
            self._delete(step, present)
            present = []
        if not (missing := {file.name for file in checkpoint.iterdir()} - {*present, MANIFEST}):
            return
        # Links keep the files, should the checkpoint be pruned in the middle of a slow upload.
        with tempfile.TemporaryDirectory(prefix=_HELD, dir=checkpoint.parent) as held:
            shutil.copytree(checkpoint, held, copy_function=os.link, dirs_exist_ok=True)
            self._transfer({self._key(step, name): Path(held, name) for name in missing}, up=True)
        self._write(self._key(step, MANIFEST), manifest)
        log.info(f"Step {step:,} is in {self.url}.")

    def _list(self) -> Listing:
        found: Listing = defaultdict(list)
        folder = f"{self.prefix}checkpoints/"
        pages = self.client.get_paginator("list_objects_v2")
        for page in pages.paginate(Bucket=self.bucket, Prefix=folder):
            for entry in page.get("Contents", []):
                if match := re.fullmatch(r"step-(\d+)/([^/]+)", entry["Key"].removeprefix(folder)):
                    found[int(match[1])].append(match[2])
        if whole := _whole(found):
            self._check_is_ours(whole[-1])
        return dict(found)

    def _check_is_ours(self, step: int) -> None:
        """Or this run would fetch another's checkpoints, and prune them."""
        manifest = Manifest.decode(self._read(step, MANIFEST), Path(self._key(step, "")))
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(self._read(step, CONFIG))
            changes = changed_settings(load(Path(file.name)), self.config, LENGTH + DATA_PATHS)
        if changes or manifest.data_fingerprint != self.fingerprint:
            raise UserError(
                f"checkpoint.mirror={self.url} holds another run: "
                f"{'; '.join(changes) or 'its data differs'}. Give each run a prefix of its own."
            )

    def _read(self, step: int, name: str) -> bytes:
        return self.client.get_object(Bucket=self.bucket, Key=self._key(step, name))["Body"].read()

    def _write(self, key: str, content: bytes) -> None:
        self.client.put_object(Bucket=self.bucket, Key=key, Body=content)

    def _delete(self, step: int, names: list[str]) -> None:
        for name in sorted(names, key=lambda name: name != MANIFEST):  # never whole but for a file
            self.client.delete_object(Bucket=self.bucket, Key=self._key(step, name))

    def _key(self, step: int, name: str) -> str:
        return f"{self.prefix}checkpoints/step-{step}/{name}"

    def _transfer(self, files: Mapping[str, Path], up: bool) -> None:
        from s3transfer.manager import TransferConfig, TransferManager

        config = TransferConfig(multipart_chunksize=64 * 2**20, max_request_concurrency=32)
        with TransferManager(self.client, config) as manager:
            start = manager.upload if up else manager.download
            jobs = [start(fileobj=str(f), bucket=self.bucket, key=key) for key, f in files.items()]
            for job in jobs:
                job.result()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError
        from s3transfer.exceptions import RetriesExceededError

        try:
            yield
        except (BotoCoreError, ClientError, RetriesExceededError) as error:
            message = f"checkpoint.mirror={self.url} cannot be used: {str(error).rstrip('.')}."
            answer = error.response if isinstance(error, ClientError) else {}
            if answer.get("ResponseMetadata", {}).get("HTTPStatusCode") in (403, 404):
                raise UserError(f"{message} Check the bucket's name and access to it.") from error
            raise _Unreachable(message) from error


def _whole(listing: Listing) -> list[int]:
    """Oldest first."""
    return sorted(step for step, names in listing.items() if MANIFEST in names)
