"""From what a user typed to the parts of a corpus: the units in which work is shared and kept."""

import glob
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..common.errors import UserError
from .cache import key_of
from .hub import HubPart, HubSource
from .records import (
    ROW_LIMIT,
    Record,
    format_of,
    has_known_suffix,
    is_compressed,
    read_records,
    reading,
)

# Fingerprints depend on where parts end, so other sizes would keep old runs from resuming.
PART_BYTES = 2**28
_FILES_A_PART = 2**12
_BLOCK = 2**16  # bytes: few system calls, and small enough to stay in the processor's cache
_DATASETS_METADATA = ("dataset_info.json", "state.json")


class Extent(NamedTuple):
    """A file, or the bytes of one from `start` to `stop`."""

    file: Path
    start: int
    stop: int
    version: tuple[int, ...]


@dataclass
class FilePart:
    extents: list[Extent]
    done: int = 0  # bytes that `records` has read, for showing progress

    @property
    def size(self) -> int:
        return sum(extent.stop - extent.start for extent in self.extents)

    @property
    def holds_tokens(self) -> bool:
        return format_of(self.extents[0].file) == "megatron"

    @cached_property
    def stamp(self) -> str:
        """Cheap, and differs after any edit, but also after a touch or a move."""
        return key_of([(str(e.file.absolute()), e.start, e.stop, e.version) for e in self.extents])

    def content_key(self) -> str:
        """Reads every byte, and differs only after an edit."""
        from xxhash import xxh3_128

        digest = xxh3_128()
        for file, start, stop, _ in self.extents:
            digest.update(f"{format_of(file)} {stop - start}".encode())
            is_lines = format_of(file) == "lines"  # its rows depend on bytes past both ends
            with reading(file), file.open("rb") as stream:
                stream.seek(max(0, start - is_lines))
                while block := stream.read(min(_BLOCK, stop - stream.tell())):
                    digest.update(block)
                digest.update(stream.readline(ROW_LIMIT) if is_lines else b"")
        return digest.hexdigest()

    def records(self) -> Iterator[Record]:
        before = 0
        for file, start, stop, _ in self.extents:
            with reading(file), file.open("rb", _BLOCK) as raw:
                for record in read_records(file, raw, start, stop):
                    self.done = before + raw.tell() - start
                    yield record
            before += stop - start

    def check_unchanged(self) -> None:
        for extent in self.extents:
            if _version(extent.file) != extent.version:
                raise UserError(
                    f"{extent.file} changed while it was being read. Run again once it is complete."
                )


@dataclass(frozen=True)
class FileSource:
    name: str
    files: list[Path]

    @cached_property
    def parts(self) -> list[FilePart]:
        """Small files are grouped, and large ones split where their format allows."""
        groups: list[list[Extent]] = []
        room = 0
        for file in self.files:
            version, kind = _version(file), format_of(file)
            size, can_split = version[0], kind in ("lines", "megatron") and not is_compressed(file)
            for start in range(0, size or 1, PART_BYTES) if can_split else [0]:
                stop = min(size, start + PART_BYTES) if can_split else size
                extent = Extent(file, start, stop, version)
                least = PART_BYTES if kind == "megatron" else PART_BYTES // _FILES_A_PART
                cost = max(least, extent.stop - start)
                if cost > room:
                    groups.append([])
                    room = PART_BYTES
                groups[-1].append(extent)
                room -= cost
        return [FilePart(group) for group in groups]

    @cached_property
    def stamp(self) -> str:
        return key_of([part.stamp for part in self.parts])

    @cached_property
    def members(self) -> set[object]:
        """What it has in common with a source that overlaps it."""
        return {file.resolve() for file in self.files}

    def first(self) -> Record | None:
        with_rows = (part for part in self.parts if not part.holds_tokens)
        return next((record for part in with_rows for record in part.records()), None)


Source = FileSource | HubSource
Part = FilePart | HubPart


def find_source(paths: Sequence[str], key: str) -> Source:
    """Several local paths make one source. `key` is the setting that named them."""
    files: list[Path] = []
    for typed in paths:
        path = Path(typed).expanduser()
        with reading(path):
            found = _files(path)
        is_local = has_known_suffix(path) or Path(typed.partition("/")[0]).exists()
        if not found and not is_local and (hub := HubSource.parse(typed, key)):
            if len(paths) > 1:
                raise UserError(f"{key} mixes {typed} from the Hub with others. Set data.weights.")
            return hub
        if not found:
            hint = "" if path.is_absolute() else f", which starts from {Path.cwd()}"
            problem = "is an empty folder" if path.is_dir() else "matches no file"
            raise UserError(f"{key}={typed} {problem}. Check the path{hint}.")
        files += found
    return FileSource(", ".join(paths), list(dict.fromkeys(files)))


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        matches = [str(path)]
    elif path.exists():
        return [_tokens_beside(path)]
    elif Path(f"{path}.idx").exists():  # Megatron names its pair of files by their prefix
        return [Path(f"{path}.bin")]
    else:
        matches = glob.glob(str(path), recursive=True)  # noqa: PTH207
    files = {_tokens_beside(file) for match in matches for file in _walk(Path(match))}
    if any(format_of(file) == "arrow" for file in files):
        if splits := next((file for file in files if file.name == "dataset_dict.json"), None):
            raise UserError(
                f"{splits.parent} holds a data set's splits, and all of them would be read. Name "
                f"one, such as {splits.parent / 'train'}."
            )
        saved = {file.parent for file in files if file.name == "state.json"}
        files -= {file for folder in saved for file in folder.glob("cache-*.arrow")}  # of a `map`
        files = {file for file in files if file.name not in _DATASETS_METADATA}
    return sorted(files)


def _walk(path: Path) -> Iterator[Path]:
    """Leaves out what is hidden. Unlike a glob, it does not pass over what it cannot list."""
    if not path.is_dir():
        yield path
        return
    for child in path.iterdir():
        if not child.name.startswith((".", "__pycache__", "__MACOSX")):
            yield from _walk(child)


def _tokens_beside(file: Path) -> Path:
    suffix = {".idx": ".bin", ".IDX": ".BIN"}.get(file.suffix)
    return file.with_suffix(suffix) if suffix else file


def _version(file: Path) -> tuple[int, ...]:
    """The change time catches an edit that keeps the size and restores the modification time."""
    with reading(file):
        status = file.stat()
    if not stat.S_ISREG(status.st_mode):
        raise UserError(f"{file} is a pipe or a device. Write the text to a file, and name that.")
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
