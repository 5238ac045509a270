"""How a saved model's text begins and ends."""

from contextlib import suppress
from typing import Any

from ...common.errors import UserError
from ...data.chat.template import ChatTemplate
from ...data.tokenizer import Tokenizer
from ...models.formats import hub


def as_text(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """As a document begins in training."""
    return tokenizer.prefix + tokenizer.encode([prompt])[0] or [tokenizer.eos]


def as_chat(tokenizer: Tokenizer, prompt: str, system: str | None) -> list[int]:
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        raise UserError(f"{tokenizer.name} has no chat template. Give plain text.")
    messages = [] if system is None else [{"role": "system", "content": system}]
    messages.append({"role": "user", "content": prompt})
    try:
        text = tokenizer.to_transformers().apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
    except TemplateError as error:
        raise UserError(f"The chat template refuses the prompt: {error}") from error
    return tokenizer.encode([text])[0]


def generation_config(tokenizer: Tokenizer) -> dict[str, Any]:
    """The one that was published beside the tokenizer, with every token that ends a reply."""
    file = tokenizer.folder and hub.find_file(str(tokenizer.folder), "generation_config.json")
    settings = hub.read_json(file) if file else {}
    settings.pop("_from_model_config", None)
    published = settings.get("eos_token_id")
    stops = [tokenizer.eos, *(published if isinstance(published, list) else [published])]
    if tokenizer.chat_template:
        with suppress(UserError):  # a template that cannot lay out plain turns was not trained
            stops.append(ChatTemplate(tokenizer.chat_template, tokenizer).stop_id)
    stops = [token for token in dict.fromkeys(stops) if token is not None]
    return settings | {"eos_token_id": stops}
