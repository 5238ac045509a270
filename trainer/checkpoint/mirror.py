"""Keeps a copy of a run's checkpoints in S3, and brings it back when the run folder is behind.

The copy is laid out as a run folder is. A checkpoint there is whole once it has its manifest.
"""

import os
import re
import shutil
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...common.errors import UserError
from ..config import Config
from ..control.run_folder import DATA_PATHS, LENGTH
from ..control.status import Status
from ..reporting.console import log
from ..settings.compose import load, to_yaml
from ..world import World
from .format import CONFIG, KEEP, MANIFEST, Manifest, saved_checkpoints

Listing = dict[int, list[str]]  # the names of the files, by step
_SET_ASIDE = f"{MANIFEST}.set-aside"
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
    mirror = Mirror(config, fingerprint)
    for step, names in world.on_main(mirror.open).items():
        _fetch(mirror, step, names, world)
    thread = ThreadPoolExecutor(1, "mirror")
    updates: list[Future[bool]] = []
    yield lambda: world.is_main and updates.append(thread.submit(mirror.try_update))
    # A run that has only stopped catches up when it goes on. One that has finished never would.
    if updates and not updates[-1].result() and status.state == "finished":
        raise UserError(
            f"The run has finished, but checkpoint.mirror={mirror.url} lacks its last checkpoint. "
            "Once S3 can be reached, the same command uploads it."
        )


def _fetch(mirror: "Mirror", step: int, names: list[str], world: World) -> None:
    folder = mirror.config.run_dir / "checkpoints"
    log.info(f"Fetching step {step:,} from {mirror.url}.")
    draft = world.on_main(lambda: folder / f".draft-{uuid.uuid4().hex}")
    world.on_all(lambda: mirror.download(step, names[world.rank :: world.size], draft))
    world.on_main(lambda: draft.rename(folder / f"step-{step}"))


class _Unreachable(UserError):
    """S3 did not answer, or failed in a way that may pass."""


class Mirror:
    def __init__(self, config: Config, fingerprint: str) -> None:
        assert config.checkpoint.mirror
        self.config, self.fingerprint = config, fingerprint
        self.has_fetched = False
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
                whole = _whole(self._list())
                settings = to_yaml(self.config).encode()
                self.client.put_object(Bucket=self.bucket, Key=self.prefix + CONFIG, Body=settings)
        except _Unreachable as error:
            if not newest:  # the mirror may hold the only copy of a run that is under way
                raise
            log.warning(f"{error} Going on from the run folder.")
            return {}
        self.has_fetched = True
        wanted = list(whole)[-self.config.checkpoint.keep :]  # the newest may prove damaged
        return {step: whole[step] for step in wanted if step > newest}

    def download(self, step: int, names: Iterable[str], folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with self._explained(), self._transfers() as transfers:
            jobs = [
                transfers.download(self.bucket, self._key(step, name), str(folder / name))
                for name in names
            ]
            for job in jobs:
                job.result()

    def try_update(self) -> bool:
        try:
            with self._explained():
                self._update()
        except (UserError, OSError) as error:
            log.warning(f"{error} The mirror is tried again after the next save.")
            return False
        return True

    def _update(self) -> None:
        local = saved_checkpoints(self.config.run_dir)
        if not local:
            return
        newest, remote = max(local), self._list()
        if not self.has_fetched and max(_whole(remote), default=0) > newest:
            raise UserError(f"{self.url} is ahead of this job, which could not reach it at first.")
        for step in _whole(remote):
            if step > newest:  # the run has gone back, and must not be fetched forward again
                source = {"Bucket": self.bucket, "Key": self._key(step, MANIFEST)}
                key = self._key(step, _SET_ASIDE)
                self.client.copy_object(CopySource=source, Bucket=self.bucket, Key=key)
                self._delete(step, [MANIFEST])
        for step, folder in reversed(local.items()):
            if step == newest or (folder / KEEP).exists():
                self._upload(step, folder, remote.get(step, []))
        self._prune(newest)

    def _upload(self, step: int, checkpoint: Path, present: list[str]) -> None:
        manifest = (checkpoint / MANIFEST).read_bytes()
        if MANIFEST not in present or self._read(step, MANIFEST) != manifest:
            self._delete(step, present)
            present = []
        missing = [file.name for file in checkpoint.iterdir() if file.name not in present]
        if not missing:
            return
        # Links keep the files, should the checkpoint be pruned in the middle of a slow upload.
        with tempfile.TemporaryDirectory(prefix=_HELD, dir=checkpoint.parent) as held:
            shutil.copytree(checkpoint, held, copy_function=os.link, dirs_exist_ok=True)
            with self._transfers() as transfers:
                jobs = [
                    transfers.upload(str(Path(held, name)), self.bucket, self._key(step, name))
                    for name in missing
                    if name != MANIFEST
                ]
                for job in jobs:
                    job.result()
        self.client.put_object(Bucket=self.bucket, Key=self._key(step, MANIFEST), Body=manifest)
        log.info(f"Step {step:,} is in {self.url}.")

    def _prune(self, newest: int) -> None:
        remote = self._list()
        kept = [step for step in _whole(remote) if step <= newest][-self.config.checkpoint.keep :]
        for step, names in remote.items():
            if step < newest and step not in kept and KEEP not in names:
                self._delete(step, names)

    def _list(self) -> Listing:
        found: Listing = defaultdict(list)
        folder = f"{self.prefix}checkpoints/"
        pages = self.client.get_paginator("list_objects_v2")
        for page in pages.paginate(Bucket=self.bucket, Prefix=folder):
            for entry in page.get("Contents", []):
                if match := re.fullmatch(r"step-(\d+)/([^/]+)", entry["Key"].removeprefix(folder)):
                    found[int(match[1])].append(match[2])
        if whole := _whole(found):
            self._check_is_ours(max(whole))
        return dict(found)

    def _check_is_ours(self, step: int) -> None:
        """Or this run would fetch another's checkpoints, and prune them."""
        manifest = Manifest.decode(self._read(step, MANIFEST), Path(self._key(step, "")))
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(self._read(step, CONFIG))
            theirs, ours = load(Path(file.name)).experiment(), self.config.experiment()
        keys = (theirs | ours).keys() - {*LENGTH, *DATA_PATHS}
        changed = sorted(key for key in keys if theirs.get(key) != ours.get(key))
        if changed or manifest.data_fingerprint != self.fingerprint:
            raise UserError(
                f"checkpoint.mirror={self.url} holds a run that differs in "
                f"{', '.join(changed) or 'its data'}. Give each run a prefix of its own."
            )

    def _read(self, step: int, name: str) -> bytes:
        return self.client.get_object(Bucket=self.bucket, Key=self._key(step, name))["Body"].read()

    def _delete(self, step: int, names: list[str]) -> None:
        for name in sorted(names, key=lambda name: name != MANIFEST):  # never whole but for a file
            self.client.delete_object(Bucket=self.bucket, Key=self._key(step, name))

    def _key(self, step: int, name: str) -> str:
        return f"{self.prefix}checkpoints/step-{step}/{name}"

    def _transfers(self) -> Any:
        from s3transfer.manager import TransferConfig, TransferManager

        config = TransferConfig(multipart_chunksize=64 * 2**20, max_request_concurrency=32)
        return TransferManager(self.client, config)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (BotoCoreError, ClientError) as error:
            message = f"checkpoint.mirror={self.url} cannot be used: {str(error).rstrip('.')}."
            code = getattr(error, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")
            if code in (403, 404):
                raise UserError(f"{message} Check the bucket's name and access to it.") from error
            raise _Unreachable(message) from error


def _whole(listing: Listing) -> Listing:
    """Oldest first."""
    return {step: names for step, names in sorted(listing.items()) if MANIFEST in names}
