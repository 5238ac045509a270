"""Text to token ids and back."""

import json
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common.errors import UserError
from .cache import key_of

if TYPE_CHECKING:
    import tokenizers

_SETTINGS = ["config.json", "special_tokens_map.json", "tokenizer_config.json"]  # the later win
_FILES = [*_SETTINGS, "tokenizer*", "added_tokens.json", "chat_template.*", "vocab.*", "merges.txt"]
_FILES += ["generation_config.json"]  # names the tokens that end a reply
# For a tokenizer.json that comes with nothing to say which tokens frame a document.
_USUAL_NAMES = {
    "bos": ["<|begin_of_text|>", "<|bos|>", "<bos>", "<s>", "[BOS]"],
    "eos": ["<|end_of_text|>", "<|endoftext|>", "<|eos|>", "<eos>", "</s>", "[EOS]"],
}


@dataclass(frozen=True)
class Tokenizer:
    name: str
    backend: "tokenizers.Tokenizer"
    bos: int | None
    eos: int
    folder: Path | None = None  # its Hugging Face files, if it has more than a tokenizer.json

    @cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @cached_property
    def fingerprint(self) -> str:
        """Follows what it does to text, not where it was loaded from."""
        spec = json.loads(self.backend.to_str())
        rules = [spec[part] for part in ("added_tokens", "normalizer", "pre_tokenizer", "model")]
        return key_of(rules, self.bos, self.eos)

    @cached_property
    def is_bytes(self) -> bool:
        plain = _byte_tokenizer()
        return self.vocab_size == plain.vocab_size and self.fingerprint == plain.fingerprint

    @property
    def prefix(self) -> list[int]:
        """What comes before a document. A token that is both BOS and EOS is not doubled."""
        return [] if self.bos in (None, self.eos) else [self.bos]

    @property
    def chat_template(self) -> str | None:
        template = self.to_transformers().chat_template
        return template.get("default") if isinstance(template, dict) else template

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Adds neither BOS nor EOS."""
        return [row.ids for row in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids)

    def name_of(self, token: int) -> str:
        return self.backend.id_to_token(token) or ""

    def save(self, folder: Path, chat_template: str | None = None) -> None:
        """Makes a copy that `load_tokenizer` and transformers read, unless one is there."""
        if folder.exists():
            return
        draft = folder.with_name(f".{folder.name}.draft")
        draft.mkdir(parents=True, exist_ok=True)
        if self.folder:
            for file in (file for pattern in _FILES for file in self.folder.glob(pattern)):
                if file.is_file():
                    shutil.copyfile(file, draft / file.name)
        else:
            self.backend.save(str(draft / "tokenizer.json"))
            settings = {"tokenizer_class": "PreTrainedTokenizerFast", **self._frame}
            (draft / "tokenizer_config.json").write_text(json.dumps(settings))
        if chat_template:
            (draft / "chat_template.jinja").write_text(chat_template, encoding="utf-8")
        draft.rename(folder)

    def to_transformers(self) -> Any:
        """For chat templates and export. Every caller gets the same object."""
        return self._transformers

    @cached_property
    def _transformers(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        if not self.folder:
            return PreTrainedTokenizerFast(tokenizer_object=self.backend, **self._frame)
        if not (self.folder / "tokenizer.json").exists():
            return _through_transformers(self.name, self.folder)
        # AutoTokenizer would put its class's rules in place of the file's, and so lose, for one,
        # SmolLM2's splitting of digits.
        return PreTrainedTokenizerFast.from_pretrained(self.folder, **self._frame)

    @property
    def _frame(self) -> dict[str, Any]:
        ids = {"bos_token": self.bos, "eos_token": self.eos}
        return {role: None if i is None else self.name_of(i) for role, i in ids.items()}


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is `bytes`, a Hub id, a folder, a `tokenizer.json` or a run folder."""
    if name == "bytes":
        return _byte_tokenizer()
    path = Path(name).expanduser()
    if not path.exists():
        path = _download(name)
    if path.parent.name == "checkpoints" and (path.parents[1] / "config.yaml").exists():
        path = path.parents[1]
    if (path / "tokenizer").is_dir():
        path = path / "tokenizer"
    elif (path / "config.yaml").exists() and not (path / "config.json").exists():
        return load_tokenizer(_named_by_run(path))
    file = path / "tokenizer.json" if path.is_dir() else path
    if file.suffix.lower() == ".json" and file.exists():
        backend, bos, eos = _from_file(name, file)
        is_whole = file.name == "tokenizer.json" and file.with_name(_SETTINGS[-1]).exists()
    else:
        loaded, is_whole = _through_transformers(name, file.parent), True  # an older format
        backend, bos, eos = loaded.backend_tokenizer, loaded.bos_token_id, loaded.eos_token_id
    if eos is None:
        raise UserError(
            f"data.tokenizer={name} has no token that ends a document. "
            'Name one as "eos_token" in a tokenizer_config.json beside it.'
        )
    # A tokenizer saved after use remembers to cut, pad or vary its input.
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return Tokenizer(name, backend, bos, eos, file.parent if is_whole else None)


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=_FILES))
    except (OSError, ValueError) as error:
        raise UserError(
            f"The tokenizer of {name} was not found. It is no file or folder here, and the Hub did "
            f"not give it: {str(error).strip().splitlines()[0]}\nCheck model.pretrained or "
            "data.tokenizer; a gated model needs HF_TOKEN."
        ) from error


def _named_by_run(folder: Path) -> str:
    import yaml

    name = yaml.safe_load((folder / "config.yaml").read_bytes()).get("data", {}).get("tokenizer")
    if not name or Path(name).resolve() == folder.resolve():
        raise UserError(f"The run in {folder} had no tokenizer. Set data.tokenizer.")
    return name


def _from_file(name: str, file: Path) -> tuple[Any, int | None, int | None]:
    """Importing transformers would cost every rank, and `myelin submit`, several seconds."""
    from tokenizers import Tokenizer as Backend

    found = filter(Path.exists, map(file.with_name, _SETTINGS))
    try:
        backend = Backend.from_str(file.read_text("utf-8-sig"))
        settings = {k: v for other in found for k, v in json.loads(other.read_bytes()).items()}
    except Exception as error:  # tokenizers raises nothing narrower
        raise UserError(f"data.tokenizer={name} is not a valid tokenizer: {error}") from error

    def special(role: str) -> int | None:
        if f"{role}_token" in settings:
            token = settings[f"{role}_token"]
            return backend.token_to_id(token["content"] if isinstance(token, dict) else token or "")
        number = settings.get(f"{role}_token_id")
        if isinstance(number, int) and number >= 0 and backend.id_to_token(number):
            return number
        usual = map(backend.token_to_id, _USUAL_NAMES[role])
        return next((number for number in usual if number is not None), None)

    return backend, special("bos"), special("eos")


def _through_transformers(name: str, folder: Path) -> Any:
    from transformers import AutoTokenizer

    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer.*", "vocab.*")):
        raise UserError(f"data.tokenizer={name} holds no tokenizer.json. Name a tokenizer.")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"data.tokenizer={name} could not be loaded: {error}") from error


def _byte_tokenizer() -> Tokenizer:
    """Ids 0 to 255 are the bytes of UTF-8; 256 and 257 begin and end a document."""
    from tokenizers import Tokenizer as Backend
    from tokenizers import decoders, models, pre_tokenizers, processors

    # Byte-level BPE's spelling of bytes: with it, one broken character spoils no others.
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in letters if ord(letter) > 255)
    vocabulary = {chr(b) if chr(b) in letters else next(stand_ins): b for b in range(256)}
    backend = Backend(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|bos|>", "<|eos|>"])
    backend.post_processor = processors.TemplateProcessing(
        single="<|bos|> $A", special_tokens=[("<|bos|>", 256)]
    )
    return Tokenizer("bytes", backend, bos=256, eos=257)
