"""The `data` section."""

import math
from dataclasses import dataclass
from typing import Any

from ..common.errors import UserError
from ..common.settings import setting

MOST_HELD_OUT = 0.05


@dataclass
class DataConfig:
    synthetic: bool = setting(
        False, "Random samples, for timing. `data=synthetic` sets it.", defines_run=True
    )
    path: Any = setting(
        None,
        "File, folder, glob or Hub id (`owner/name:subset:split`) of the text, or a list of them.",
        defines_run=True,
        as_typed=True,
    )
    weights: list[float] | None = setting(
        None,
        "The share of training tokens that each of `data.path` gets. By default, its size.",
        defines_run=True,
    )
    column: str | None = setting(
        None,
        "The column that holds the text, if it is not obvious. Of `a,b`, the first that exists.",
        defines_run=True,
        as_typed=True,
    )
    eval_path: str | None = setting(
        None,
        "Held-out text, all of which is evaluated. By default a part of `data.path` is held out.",
        defines_run=True,
        as_typed=True,
    )
    held_out: int = setting(
        256,
        "Sequences to hold out without `data.eval_path`, if that is at most 5% of the data.",
        minimum=0,
        defines_run=True,
    )
    tokenizer: str | None = setting(
        None,
        "Hub id, folder, `tokenizer.json`, run folder or `bytes`. Defaults to the pretrained "
        "model's.",
        defines_run=True,
        as_typed=True,
    )
    special_tokens: bool = setting(
        False,
        "Read a special token's name in a document, such as `<|endoftext|>`, as that token.",
        defines_run=True,
    )
    seq_len: int = setting(2048, "Tokens in a sequence.", minimum=1, defines_run=True)
    isolate_documents: bool = setting(
        False, "Keep packed documents from attending to each other.", defines_run=True
    )
    chat_template: str | None = setting(
        None,
        "A Jinja file to lay out conversations with. Defaults to the tokenizer's, or else a plain "
        "one.",
        defines_run=True,
        as_typed=True,
    )

    @property
    def paths(self) -> list[str]:
        listed = self.path if isinstance(self.path, list) else [self.path]
        return [str(path) for path in listed if path not in (None, "")]

    def check(self) -> None:
        if self.synthetic and self.paths:
            raise UserError("data.path is set, but this run uses synthetic data. Add data=text.")
        if self.synthetic:
            return
        if not self.paths:
            raise UserError("data.path is not set. Name a corpus, or use data=synthetic.")
        if not self.tokenizer:
            raise UserError("data.tokenizer is not set. Give a Hub id, a folder or `bytes`.")
        if self.weights is not None:
            is_valid = all(0 < weight < math.inf for weight in self.weights)
            if not is_valid or len(self.weights) != len(self.paths):
                raise UserError(
                    f"data.weights={self.weights} must give each of the {len(self.paths)} in "
                    "data.path a number above 0, as in data.path=[web,code] data.weights=[3,1]."
                )
