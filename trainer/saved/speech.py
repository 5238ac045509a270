"""How a saved model reads and ends text: its tokenizer, chat template and stop tokens."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ...common.errors import UserError
from ...data.chat.template import ChatTemplate
from ...data.tokenizer import Tokenizer, load_tokenizer
from ...models.config import brings_shape
from ...models.formats import hub
from ...models.formats.record import read_record
from .loaded import Saved


@dataclass(frozen=True)
class Speech:
    tokenizer: Tokenizer
    generation: dict[str, Any]  # the published model's `generation_config.json`

    @cached_property
    def has_template(self) -> bool:
        # `transformers` takes seconds to import, and a tokenizer with no folder has no template.
        return bool(self.tokenizer.folder and self.tokenizer.to_transformers().chat_template)

    @cached_property
    def stop_ids(self) -> list[int]:
        tokenizer, published = self.tokenizer, self.generation.get("eos_token_id")
        special = tokenizer.backend.get_added_tokens_decoder()  # a run may have changed tokenizer
        ids = [
            i for i in (published if isinstance(published, list) else [published]) if i in special
        ]
        if self.has_template:
            source = tokenizer.to_transformers().get_chat_template()
            with suppress(UserError):  # a template that cannot lay out plain turns was not trained
                ids.append(ChatTemplate(source, tokenizer).stop_id)
        return list(dict.fromkeys([tokenizer.eos, *ids]))

    def as_text(self, prompt: str) -> list[int]:
        """As a document begins in training."""
        ids = self.tokenizer.prefix + self.tokenizer.encode([prompt])[0]
        return ids or [self.tokenizer.eos]

    def as_chat(self, prompt: str, system: str | None) -> list[int]:
        from jinja2 import TemplateError

        if not self.has_template:
            raise UserError(f"{self.tokenizer.name} has no chat template. Give plain text.")
        messages = [] if system is None else [{"role": "system", "content": system}]
        messages.append({"role": "user", "content": prompt})
        try:
            text = self.tokenizer.to_transformers().apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except TemplateError as error:
            raise UserError(f"The chat template refuses the prompt: {error}") from error
        return self.tokenizer.encode([text])[0]


def open_speech(saved: Saved) -> Speech | None:
    """None for a run on synthetic data, and for a folder with no tokenizer."""
    folder = Path(saved.name).expanduser()
    if saved.run:
        if saved.run.checkpoint.config.data.synthetic:
            return None
    elif folder.is_dir() and not [*folder.glob("tokenizer*"), *folder.glob("vocab.*")]:
        return None
    return Speech(load_tokenizer(saved.name), _generation_config(saved.name))


def _generation_config(source: str | None) -> dict[str, Any]:
    while source and (record := read_record(source)):
        source = record.pretrained
    if not (source and brings_shape(source)):
        return {}
    file = hub.find_file(source, "generation_config.json")
    return hub.read_json(file) if file else {}
