"""Reads the rows of a local file, and knows the line of each.

`datasets` reads only the Hub for us: its file loaders cannot name a bad line, and they turn text
such as "NA" or a date into something else.
"""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..common.errors import UserError

ROW_LIMIT = 2**27  # characters
_READ = 2**20
_FORMATS = {
    ".jsonl": "lines",
    ".ndjson": "lines",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".bin": "megatron",
}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the latter stand for bytes that are not UTF-8
_BETWEEN_VALUES = re.compile(r"[\s,]*")


class Place(NamedTuple):
    file: Path | str
    number: int = 1
    unit: str = "line"
    offset: int = 0  # the byte from which `number` counts

    def after(self, text: str) -> "Place":
        return self._replace(number=self.number + text.count("\n"))

    def __str__(self) -> str:
        number = self.number
        if self.offset:
            with Path(self.file).open("rb") as stream:
                for done in range(0, self.offset, _READ):
                    number += stream.read(min(_READ, self.offset - done)).count(b"\n")
        return f"{self.file}, {self.unit} {number}"


class Record(NamedTuple):
    fields: dict[str, Any]
    place: Place
    is_plain: bool = False  # bare text, which has no columns to choose from
    continues: bool = False  # a long text file comes in several records


def format_of(file: Path) -> str:
    name = file.with_suffix("") if is_compressed(file) else file
    return _FORMATS.get(name.suffix.lower(), "text")


def is_compressed(file: Path) -> bool:
    return file.suffix.lower() in _UNPACKERS


def has_known_suffix(file: Path) -> bool:
    return file.suffix.lower() in {*_FORMATS, *_UNPACKERS, ".txt"}


def read_records(file: Path, raw: IO[bytes], start: int, stop: int) -> Iterator[Record]:
    """Of plain JSON Lines, only the rows that begin between the bytes `start` and `stop`."""
    kind, unpack = format_of(file), _UNPACKERS.get(file.suffix.lower())
    stream = unpack(raw) if unpack else raw
    if kind == "lines":
        return _json_lines(file, stream, start, math.inf if unpack else stop)
    if kind in ("parquet", "arrow"):
        return _table(file, stream, kind)
    text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
    return {"json": _json_values, "csv": _csv}.get(kind, _text)(file, text)


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, RecursionError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{file} could not be read: {error}. Repair or remove it.") from error


def _open_zstd(raw: IO[bytes]) -> IO[bytes]:
    """The standard library has it only from Python 3.14."""
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(raw, "zstd"))


_UNPACKERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def _text(file: Path, text: IO[str]) -> Iterator[Record]:
    place, blocks = Place(file), iter(lambda: text.read(_READ), "")
    for block, following in itertools.pairwise(itertools.chain([text.read(_READ)], blocks, [""])):
        yield Record({"text": _checked(block, place)}, place, True, continues=bool(following))
        place = place.after(block)


def _json_lines(file: Path, stream: IO[bytes], start: int, stop: float) -> Iterator[Record]:
    if start:
        stream.seek(start - 1)
        start += len(stream.readline(ROW_LIMIT + 1)) - 1
    position, number = start, 0
    while position < stop and (line := stream.readline(ROW_LIMIT + 1)):
        position, number = position + len(line), number + 1
        place = Place(file, number, offset=start)
        _check_length(len(line), place)
        text = line.decode("utf-8", "surrogateescape").removeprefix("\ufeff")
        if _checked(text, place).strip():
            try:
                value = json.loads(text)
            except json.JSONDecodeError as error:
                raise _not_json(error, place) from error
            yield _record(value, place)


def _json_values(file: Path, text: IO[str]) -> Iterator[Record]:
    """An array of rows, or rows one after another, without holding the whole file."""
    decode = json.JSONDecoder().raw_decode
    held, at, place, in_array, is_first = "", 0, Place(file), False, True

    def read_more() -> bool:
        nonlocal held, at
        held, at = held[at:], 0
        _check_length(len(held), place)
        held += (more := _checked(text.read(max(_READ, len(held))), place.after(held)))
        return bool(more)

    while at < len(held) or read_more():
        if (gap := _BETWEEN_VALUES.match(held, at)) and gap[0]:
            place, at = place.after(gap[0]), gap.end()
        elif held[at] == ("]" if in_array else "[") and (in_array or is_first):
            in_array, is_first, at = not in_array, False, at + 1
        else:
            try:
                value, end = decode(held, at)
            except json.JSONDecodeError as error:
                mistake = _not_json(error, place.after(held[at : error.pos]))
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(held) - 16
                if is_cut and read_more():
                    continue
                raise mistake from error
            yield _record(value, place)
            place, at, is_first = place.after(held[at:end]), end, False
    if in_array:
        raise UserError(f"{place}: the array never ends. Is the file cut short?")


def _csv(file: Path, text: IO[str]) -> Iterator[Record]:
    def lines() -> Iterator[str]:
        for number, line in enumerate(iter(lambda: text.readline(ROW_LIMIT + 1), ""), 1):
            _check_length(len(line), Place(file, number))
            yield _checked(line, Place(file, number))

    peeked, all_lines = itertools.tee(lines())
    header = next(filter(str.strip, peeked), "")
    del peeked  # or it would keep every line
    # Spreadsheets save with the separator of their locale. Only the header is free of prose.
    separator = max("\t,;" if ".tsv" in file.name.lower() else ",;\t", key=header.count)
    csv.field_size_limit(ROW_LIMIT)
    rows, names, place = csv.reader(all_lines, delimiter=separator, strict=True), [], Place(file)
    try:
        for row in rows:
            if not any(map(str.strip, row)):
                pass
            elif not names:
                names = [name.strip() for name in row]
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise UserError(f"{place}: two columns are named {twice[0]!r}. Rename one.")
            elif len(row) == len(names):
                yield Record(dict(zip(names, row, strict=True)), place)
            else:
                raise csv.Error(f"the row has {len(row)} fields and the header {len(names)}")
            place = Place(file, rows.line_num + 1)
    except csv.Error as error:
        raise UserError(
            f"{place}: {error}. The first row must name the columns, and text that holds "
            f"{separator!r} or a quote must be quoted."
        ) from error


def _table(file: Path, stream: IO[bytes], kind: str) -> Iterator[Record]:
    from pyarrow import ipc, parquet

    if kind == "parquet":
        table = parquet.ParquetFile(stream, buffer_size=_READ, pre_buffer=False)
        batches = table.iter_batches(256, use_threads=False)
    else:
        is_file = stream.read(6) == b"ARROW1"
        stream.seek(0)
        reader: Any = ipc.open_file(stream) if is_file else ipc.open_stream(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        yield arrow_record(row, Place(file, number, "row"))


def arrow_record(row: dict[str, Any], place: Place) -> Record:
    return Record({column: _unfilled(value) for column, value in row.items()}, place)


def _unfilled(value: Any) -> Any:
    """Arrow gives each nested object the keys of all, such as another tool's arguments."""
    if isinstance(value, dict):
        return {key: _unfilled(inner) for key, inner in value.items() if inner is not None}
    return list(map(_unfilled, value)) if isinstance(value, list) else value


def _record(value: Any, place: Place) -> Record:
    if isinstance(value, str):
        return Record({"text": value}, place, is_plain=True)
    if not isinstance(value, dict):
        raise UserError(
            f'{place}: a row must be an object, such as {{"text": "..."}}. '
            "If the file is one JSON array, name it .json."
        )
    return Record(value, place)


def _checked(text: str, start: Place) -> str:
    if (not text.isascii() or "\0" in text) and (bad := _NOT_TEXT.search(text)):
        cause = " (it holds a NUL byte)" if bad[0] == "\0" else ""
        raise UserError(
            f"{start.after(text[: bad.start()])}: this is not UTF-8 text{cause}. Save the file as "
            "UTF-8 or, if it is no part of the corpus, leave it out with a glob such as "
            "'folder/**/*.txt'."
        )
    return text


def _check_length(length: int, place: Place) -> None:
    if length > ROW_LIMIT:
        raise UserError(f"{place}: the row is over the limit of {ROW_LIMIT >> 20} MiB. Split it.")


def _not_json(error: json.JSONDecodeError, place: Place) -> UserError:
    return UserError(
        f"{place}: this is not valid JSON ({error.msg}). Repair or remove the row. A file whose "
        "rows span lines must be named .json."
    )
