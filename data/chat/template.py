"""Lays a conversation out as text, and finds the replies in it without the template's help.

A reply is what the template adds to the prompt that it gives at inference, up to and including
the end-of-turn token.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from ...common.errors import UserError
from ..cache import key_of
from ..config import DataConfig
from ..tokenizer import Tokenizer
from .records import Conversation, Message

# For base models. It needs no token that they have not been trained on.
PLAIN = r"""{{- bos_token if bos_token and bos_token != eos_token }}
{%- for message in messages %}
    {{- message.role | capitalize ~ ':\n' ~ message.content | trim }}
    {{- eos_token if message.role == 'assistant' else '\n' }}
{%- endfor %}
{{- 'Assistant:\n' if add_generation_prompt }}"""

# Some templates print today's date, which would give a resumed run other samples.
_TODAY = datetime(2025, 1, 1)
_QUESTION = {"role": "user", "content": "Question"}
_FIX = "Set data.chat_template to a template that suits the data."


@dataclass
class Transcript:
    text: str
    replies: list[tuple[int, int]]  # ranges of characters


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        from jinja2 import TemplateError

        # Private, but the public function hides `strftime_now` and copies the messages each time.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        self.source, self.tokenizer = source, tokenizer
        self._special_tokens = tokenizer.to_transformers().special_tokens_map
        self.fingerprint = key_of(source, self._special_tokens, tokenizer.fingerprint)
        try:
            self._template = _compile_jinja_template(source)
        except TemplateError as error:
            raise UserError(f"The chat template is not valid Jinja: {error}. {_FIX}") from error
        self.stop_id, self._after_stop, self._missing_stop = self._find_end_of_turn()

    def transcripts(self, conversation: Conversation) -> Iterator[Transcript]:
        """One, unless the template rewrites earlier turns, as Qwen3's drops their reasoning.

        Each reply then still follows the very text that it would follow at inference.
        """
        current = Transcript("", [])
        for index in conversation.replies:
            prompt, reply = self._exchange(conversation.messages[: index + 1], conversation.tools)
            _check_complete(reply, conversation.messages[index])
            if not prompt.startswith(current.text):
                yield current
                current = Transcript("", [])
            current.text = prompt + reply.removesuffix(self._after_stop) + self._missing_stop
            current.replies.append((len(prompt), len(current.text)))
        if current.replies:
            yield current

    def _exchange(self, messages: list[Message], tools: Any) -> tuple[str, str]:
        """The text before the last message, and the text of that message."""
        prompt, whole = self._render(messages[:-1], tools, True), self._render(messages, tools)
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        shared = _shared_start(prompt, whole)
        after_question = self._render([_QUESTION], tools, True).rpartition(_QUESTION["content"])[2]
        if len(prompt) - len(shared) <= len(after_question):
            return shared, whole[len(shared) :]  # only the opening of the reply differs
        # The history is laid out anew, as Mistral's system message moves. Take the reply alone.
        alone = [_QUESTION, messages[-1]]
        if messages == alone:
            raise UserError(f"the chat template's replies do not follow its prompts. {_FIX}")
        return prompt, self._exchange(alone, tools)[1]

    def _render(self, messages: list[Message], tools: Any, prompting: bool = False) -> str:
        try:
            return self._template.render(
                messages=messages,
                tools=tools,
                add_generation_prompt=prompting,
                strftime_now=_TODAY.strftime,
                **self._special_tokens,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(f"the chat template refuses it: {error}") from error

    def _find_end_of_turn(self) -> tuple[int, str, str]:
        """The token that ends a reply, the text after it, and the text to add if there is none."""
        exchange = [_QUESTION, {"role": "assistant", "content": "Marker"}]
        try:
            _, *tails = self._render(exchange * 2, None).split("Marker")
        except UserError as error:
            raise UserError(f"A plain conversation was tried, and {error}. {_FIX}") from error
        if not tails:
            raise UserError(f"The chat template leaves out the assistant's replies. {_FIX}")
        backend, eos = self.tokenizer.backend, self.tokenizer.eos
        eos_text, added = str(backend.id_to_token(eos)), backend.get_added_tokens_decoder()
        if eos_text in _shared_start(tails[0], tails[-1]):  # it ends turns, not only the whole
            return eos, tails[-1].partition(eos_text)[2], ""
        for token in backend.encode(tails[-1], add_special_tokens=False).ids:
            if token in added and added[token].special:
                return token, tails[-1].partition(added[token].content)[2], ""
        return eos, "", eos_text


def load_template(config: DataConfig, tokenizer: Tokenizer) -> ChatTemplate:
    if not config.chat_template:
        return ChatTemplate(tokenizer.chat_template or PLAIN, tokenizer)
    try:
        source = Path(config.chat_template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(
            f"data.chat_template={config.chat_template} could not be read: {error}"
        ) from error
    return ChatTemplate(source, tokenizer)


def _shared_start(one: str, other: str) -> str:
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return one[: next(differences, len(other))]


def _check_complete(reply: str, message: Message) -> None:
    """Templates drop what they do not know, such as tool calls, and say nothing."""
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    for part in [message["content"], message.get("reasoning_content", ""), *names]:
        if part not in reply and "".join(part.split()) not in "".join(reply.split()):
            raise UserError(f"the chat template drops or alters this reply: {part!r:.80}. {_FIX}")
