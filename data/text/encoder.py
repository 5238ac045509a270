"""From records to tokens: finds each document's text, and frames it with one BOS and one EOS."""

import copy
import logging
import re
from array import array
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...common.errors import UserError
from ..cache import key_of
from ..chat.records import is_chat
from ..config import DataConfig
from ..records import Record
from ..tokenizer import Tokenizer

if TYPE_CHECKING:
    import tokenizers

log = logging.getLogger("myelin")

# A tokenizer gives a text one core and some 100 bytes a character, so long ones go in passages.
PASSAGE = 2**15  # characters
_LEAD = 8
_SEAMS = [re.compile(r"(?<=[^\W\d_]) [^\W\d_]"), re.compile(r"(?<=\S\n)\S")]  # no token spans these
_TEXT_COLUMNS = ("text", "content", "raw_content", "document", "body", "code")
_HALF_A_PAIR = re.compile("[\ud800-\udfff]")


class Passage(NamedTuple):
    """A document, or a stretch of a long one."""

    text: str
    lead: str = ""  # the end of the passage before, unless this one begins its document
    is_last: bool = True

    @property
    def is_empty(self) -> bool:
        return not (self.text or self.lead)


class Encoder:
    def __init__(self, tokenizer: Tokenizer, config: DataConfig) -> None:
        self.tokenizer, self.reads_special_tokens = tokenizer, config.special_tokens
        self.columns = config.column.split(",") if config.column else []
        self.dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")
        self.key = key_of(tokenizer.fingerprint, self.columns, self.reads_special_tokens)
        self._eos_name = tokenizer.name_of(tokenizer.eos)
        self._bos_name = tokenizer.name_of((tokenizer.prefix or [tokenizer.eos])[0])
        self._should_warn = not self.reads_special_tokens

    def passages(self, records: Iterable[Record]) -> Iterator[Passage]:
        held = lead = ""
        file, columns, is_only_column = None, [], False
        for record in records:
            if record.place.file != file:  # chosen once a file, so that an odd row is refused
                file, columns = record.place.file, self.columns_of(record)
                is_only_column = not self.columns and columns[0].lower() not in _TEXT_COLUMNS
            if is_only_column and len(record.fields) > 1:
                columns = []
            text = held + _text_of(record, columns)
            if not (held or lead):
                text = text.removeprefix(self._bos_name)
            if not record.continues:
                text = text.removesuffix(self._eos_name)
            if self._should_warn and self._eos_name in text:
                self._warn_of_special_token(record)
            start = 0
            while len(text) - start > 2 * PASSAGE:
                stop = _seam(text, start + PASSAGE)
                yield Passage(text[start:stop], lead, is_last=False)
                start, lead = stop, text[stop - _LEAD : stop]
            held = text[start:]
            if not record.continues:
                yield Passage("" if held.isspace() and not lead else held, lead)
                held = lead = ""

    def columns_of(self, first: Record) -> list[str]:
        """Where the text is in the file that begins with `first`."""
        if not self.columns and is_chat(first.fields):
            raise UserError(
                f"{first.place}: this is a conversation, but the run's first file is text. Leave "
                "out one kind, with a glob such as 'folder/*.jsonl', or name a data.column."
            )
        by_name = {name.lower(): name for name in first.fields}
        usual = [by_name[name] for name in _TEXT_COLUMNS if name in by_name]
        # Ids and labels have no spaces, and a heading that has is more likely a first row of text.
        prose = [n for n, v in first.fields.items() if n.isidentifier() and " " in str(v).strip()]
        columns = self.columns or usual[:1] or (prose if len(first.fields) == 1 else [])
        _text_of(first, columns)
        return columns

    def encode(self, passages: list[Passage]) -> np.ndarray:
        passages = [passage for passage in passages if not passage.is_empty]
        if self.tokenizer.is_bytes and not self.reads_special_tokens:
            return self._encode_bytes(passages)
        tokens, prefix = array("I"), self.tokenizer.prefix
        rows = self._backend.encode_batch_fast(
            [passage.lead + passage.text for passage in passages], add_special_tokens=False
        )
        for passage, row in zip(passages, rows, strict=True):
            if passage.lead:
                tokens.fromlist(self._after_lead(passage, row.ids))
            else:
                tokens.fromlist(prefix)
                tokens.fromlist(row.ids)
            if passage.is_last:
                tokens.append(self.tokenizer.eos)
        return np.asarray(tokens, self.dtype)

    def _encode_bytes(self, passages: list[Passage]) -> np.ndarray:
        # UTF-8 never holds the two highest bytes, so they can stand for BOS and EOS.
        framed = (b"\xfe" * (not p.lead) + p.text.encode() + b"\xff" * p.is_last for p in passages)
        tokens = np.frombuffer(b"".join(framed), np.uint8).astype(self.dtype)
        tokens[tokens >= 0xFE] += self.tokenizer.eos - 0xFF
        return tokens

    def _after_lead(self, passage: Passage, ids: list[int]) -> list[int]:
        """The lead takes whatever a tokenizer does to the start of a text, like adding a space."""
        lead = self._backend.encode(passage.lead, add_special_tokens=False).ids
        if ids[: len(lead)] == lead:
            return ids[len(lead) :]
        return self._backend.encode(passage.text, add_special_tokens=False).ids

    @cached_property
    def _backend(self) -> "tokenizers.Tokenizer":
        if self.reads_special_tokens:
            return self.tokenizer.backend
        backend = copy.deepcopy(self.tokenizer.backend)
        backend.encode_special_tokens = True
        return backend

    def _warn_of_special_token(self, record: Record) -> None:
        self._should_warn = False
        log.warning(
            f"{record.place}: {self._eos_name} inside a document is kept as plain text. "
            "If it stands for the token, set data.special_tokens=true."
        )


def _text_of(record: Record, columns: list[str]) -> str:
    fields = record.fields
    column = "text" if record.is_plain else next(filter(fields.__contains__, columns), None)
    if column is None:
        problem = f"no column '{columns[0]}'" if columns else "no obvious text column"
        raise UserError(
            f"{record.place}: there is {problem}. Its columns are {list(fields)!r:.300}. "
            "Name the one to train on with data.column. A CSV must begin with its column names."
        )
    text = "" if fields[column] is None else fields[column]
    if not isinstance(text, str):
        raise UserError(
            f"{record.place}: '{column}' holds {text!r:.60}, which is not text. "
            "Repair the row, or name another column with data.column."
        )
    if not text.isascii() and _HALF_A_PAIR.search(text):
        raise UserError(f"{record.place}: the text has half a surrogate pair. Repair the row.")
    return text


def _seam(text: str, start: int) -> int:
    """Where to cut soon after `start`, so that the halves get the tokens of the whole."""
    found = (seam.search(text, start, start + PASSAGE) for seam in _SEAMS)
    return next((match.start() for match in found if match), start)
