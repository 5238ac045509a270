"""Text to token ids and back."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ..common.errors import UserError

if TYPE_CHECKING:
    import tokenizers


@dataclass(frozen=True)
class Tokenizer:
    name: str
    backend: "tokenizers.Tokenizer"
    bos: int | None
    eos: int

    @cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [row.ids for row in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids)


def load_tokenizer(name: str) -> Tokenizer:
    if name == "bytes":
        return _byte_tokenizer()
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(Path(name).parent if Path(name).is_file() else name)
    except (OSError, ValueError) as error:
        raise UserError(f"data.tokenizer={name} could not be loaded: {error}") from error
    return Tokenizer(name, loaded.backend_tokenizer, loaded.bos_token_id, loaded.eos_token_id)


def _byte_tokenizer() -> Tokenizer:
    """Ids 0 to 255 are the bytes of UTF-8; 256 and 257 begin and end a document."""
    from tokenizers import Tokenizer as Backend
    from tokenizers import decoders, models

    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = Backend(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()
    backend.add_special_tokens(["<|bos|>", "<|eos|>"])
    return Tokenizer("bytes", backend, bos=256, eos=257)
