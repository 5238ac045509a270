"""The `data` section."""

from dataclasses import dataclass

from ..common.errors import UserError
from ..common.settings import setting


@dataclass
class DataConfig:
    synthetic: bool = setting(
        False, "Random samples, for timing. `data=synthetic` sets it.", defines_run=True
    )
    path: str | None = setting(
        None, "File, folder, glob or Hub id of the text.", defines_run=True, as_typed=True
    )
    eval_path: str | None = setting(
        None,
        "Held-out text. By default a part of `data.path` is held out.",
        defines_run=True,
        as_typed=True,
    )
    tokenizer: str | None = setting(
        None,
        "Hub id, folder, `tokenizer.json` or `bytes`. Defaults to the pretrained model's.",
        defines_run=True,
        as_typed=True,
    )
    seq_len: int = setting(2048, "Tokens in a sequence.", minimum=1, defines_run=True)
    isolate_documents: bool = setting(
        False, "Keep packed documents from attending to each other.", defines_run=True
    )

    def check(self) -> None:
        if self.synthetic and self.path:
            raise UserError("data.path is set, but this run uses synthetic data. Add data=text.")
        if not self.synthetic and not self.path:
            raise UserError("data.path is not set. Name a corpus, or use data=synthetic.")
        if not self.synthetic and not self.tokenizer:
            raise UserError("data.tokenizer is not set. Give a Hub id, a folder or `bytes`.")
