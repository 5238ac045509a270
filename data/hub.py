"""A data set on the Hugging Face Hub, streamed through `datasets` at one fixed commit."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..common.errors import UserError
from .cache import cache_folder, claim, key_of, read_note, write_note
from .records import Place, Record, arrow_record

# The stream begins with the heads of several files, so that what is held out of its beginning
# stands for the whole corpus, however little of it a run reads.
HEAD_FILES = 32
HEAD_CHARACTERS = 2**26
_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:@([^:]+))?(?::([^:]*))?(?::([^:]+))?", re.ASCII)


@dataclass(frozen=True)
class HubSource:
    name: str
    key: str  # the setting that named it
    repository: str
    revision: str | None
    subset: str | None
    split: str

    @staticmethod
    def parse(typed: str, key: str) -> "HubSource | None":
        """`owner/name[@revision][:subset[:split]]`"""
        if not (match := _NAME.fullmatch(typed)):
            return None
        repository, revision, subset, split = match.groups()
        return HubSource(typed, key, repository, revision, subset or None, split or "train")

    @property
    def members(self) -> set[object]:
        return {(self.repository, self.subset or "default", self.split)}

    @property
    def is_pinned(self) -> bool:
        return self._pin_file.exists()

    @property
    def commit(self) -> str:
        return self._pin["commit"]

    @cached_property
    def stamp(self) -> str:
        return key_of(self.repository, self.commit, self.subset, self.split)

    @cached_property
    def parts(self) -> list["HubPart"]:
        return [HubPart(self, (file,)) for file in range(self._pin["files"])]

    @cached_property
    def stream(self) -> list["HubPart"]:
        """The same rows in a fixed shuffled order of files, which come sorted by date or topic."""
        files = sorted(range(self._pin["files"]), key=key_of)
        heads = tuple(files[:HEAD_FILES])
        quota = HEAD_CHARACTERS // len(heads)
        rests = [HubPart(self, (file,), quota * (file in heads)) for file in files]
        return [HubPart(self, heads, quota, is_head=True), *rests]

    def records_of(self, file: int) -> Iterator[Record]:
        name = f"{self.name}, file {file + 1}"
        with self._explained():
            for number, row in enumerate(self._dataset.shard(self._pin["files"], file), 1):
                yield arrow_record(row, Place(name, number, "row"))

    def first(self) -> Record | None:
        return Record(self._pin["first"], Place(f"{self.name}, file 1", 1, "row"))

    @property
    def _pin_file(self) -> Path:
        name = key_of(self.repository, self.revision, self.subset, self.split)
        return cache_folder("hub") / f"{name}.json"

    @cached_property
    def _pin(self) -> dict[str, Any]:
        """One process asks the Hub. Every other, and every later run, reads its answer."""
        if not self.is_pinned:
            with claim(self._pin_file, wait=True), self._explained():
                if not self.is_pinned:
                    write_note(self._pin_file, self._look_up())
        return read_note(self._pin_file) or {}

    def _look_up(self) -> dict[str, Any]:
        from huggingface_hub import dataset_info

        commit = dataset_info(self.repository, revision=self.revision, timeout=20).sha
        dataset = self._load(commit)
        first = json.loads(json.dumps(next(iter(dataset), {}), default=lambda _: None))
        return {"commit": commit, "files": dataset.num_shards, "first": first}

    @cached_property
    def _dataset(self) -> Any:
        return self._load(self.commit)

    def _load(self, commit: str | None) -> Any:
        import datasets

        datasets.disable_progress_bars()
        return datasets.load_dataset(
            self.repository, self.subset, split=self.split, revision=commit, streaming=True
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the network, the Hub and each file format have their own
            cause = " ".join(str(error).split())
            raise UserError(
                f"{self.key}={self.name} is no file or folder here, and the Hub did not give it: "
                f"{cause}\nCheck the name (owner/name:subset:split), the network and, for a gated "
                "data set, HF_TOKEN. The same command goes on from where this one stopped."
            ) from error


@dataclass(frozen=True)
class HubPart:
    """The rows of `files` within the first `quota` characters of each, or else those after."""

    source: HubSource
    files: tuple[int, ...]
    quota: int = 0
    is_head: bool = False

    size, done = 1, 0  # for showing progress: each counts the same

    @property
    def stamp(self) -> str:
        return key_of(self.source.stamp, self.files, self.quota, self.is_head)

    def content_key(self) -> str:
        return self.stamp

    def records(self) -> Iterator[Record]:
        for file in self.files:
            seen = 0
            for record in self.source.records_of(file):
                if (seen < self.quota) == self.is_head:
                    yield record
                elif self.is_head:
                    break
                seen += sum(len(v) for v in record.fields.values() if isinstance(v, str))

    def check_unchanged(self) -> None:
        """A commit cannot change."""
