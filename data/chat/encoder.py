"""From conversations to token ids, each marked as a target or not."""

import json
import re
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ...common.errors import UserError
from ..cache import key_of
from ..records import Record
from .records import read_conversation
from .template import ChatTemplate, Transcript

TOKEN = np.dtype([("id", "<i4"), ("is_target", "?")])

# Put inside a special token's name, it keeps the name from matching, and is then normalized away.
# Unicode reserves it for a program's internal use.
_BREAK = "\ufdd0"


class ChatEncoder:
    """Unless `special_tokens` is set, only the template can write one: messages stay text."""

    def __init__(self, template: ChatTemplate, special_tokens: bool) -> None:
        self.template = template
        self.key = key_of(template.fingerprint, special_tokens)
        added = template.tokenizer.backend.get_added_tokens_decoder().values()
        names = [token.content for token in added if token.special and not special_tokens]
        self._names = re.compile("|".join(map(re.escape, names))) if names else None

    def encode(self, records: list[Record]) -> list[list[np.ndarray]]:
        """For each record, the tokens of each of its transcripts."""
        conversations = [self._transcripts(record) for record in records]
        texts = [transcript.text for transcripts in conversations for transcript in transcripts]
        encodings = iter(self._backend.encode_batch(texts, add_special_tokens=False))
        return [[_marked(next(encodings), each) for each in parts] for parts in conversations]

    def _transcripts(self, record: Record) -> list[Transcript]:
        try:
            read = read_conversation(record.fields)
            read = replace(
                read, messages=self._as_text(read.messages), tools=self._as_text(read.tools)
            )
            transcripts = list(self.template.transcripts(read))
            for transcript in transcripts:
                transcript.text.encode()  # JSON can spell half of a character
        except (UserError, UnicodeEncodeError) as error:
            raise UserError(f"{record.place}: {error}") from error
        return transcripts

    def _as_text(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._as_text(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._as_text(item) for item in value]
        if isinstance(value, str) and self._names:
            return self._names.sub(lambda name: name[0][0] + _BREAK + name[0][1:], value)
        return value

    @cached_property
    def _backend(self) -> Any:
        """A copy of transformers' own, which is what a server will use."""
        from tokenizers import Tokenizer

        spec = json.loads(self.template.tokenizer.to_transformers().backend_tokenizer.to_str())
        steps = [{"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}]
        if spec["normalizer"]:
            steps.append(spec["normalizer"])
        else:  # as GPT-2's: matching before or after was all one
            for token in spec["added_tokens"]:
                token["normalized"] = False
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))


def _marked(encoding: Any, transcript: Transcript) -> np.ndarray:
    """Targets go by place in the text, never by id, so padding may well be EOS."""
    tokens = np.zeros(len(encoding), TOKEN)
    tokens["id"] = encoding.ids
    starts, ends = np.array(encoding.offsets).T
    for start, end in transcript.replies:
        tokens["is_target"] |= (ends > start) & (starts < end)
    tokens["is_target"][0] = False
    return tokens
