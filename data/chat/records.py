"""Reads the usual layouts of chat and instruction records as one kind of conversation."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...common.errors import UserError

Message = dict[str, Any]

_LAYOUTS = [("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output")]
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "ipython"), "tool"),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")  # templates differ in which they read


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # as chat templates take them
    replies: list[int]  # the messages to learn
    tools: list[Any] | None = None


def is_chat(record: Mapping[str, Any]) -> bool:
    names = {name.lower() for name in record}
    return any(names >= set(layout) for layout in _LAYOUTS)


def read_conversation(record: Mapping[str, Any]) -> Conversation:
    """Takes `messages`, ShareGPT's `conversations`, prompt/completion and Alpaca records."""
    record = _without_nulls({name.lower(): value for name, value in record.items()})
    context = []  # messages that are read but not learned
    if key := next((key for key in ("messages", "conversations") if key in record), None):
        turns = _listed(record, key)
    elif "prompt" in record and "completion" in record:
        context, turns = _turns(record, "prompt", "user"), _turns(record, "completion", "assistant")
    elif "instruction" in record and "output" in record:
        turns = _alpaca_turns(record)
    else:
        raise UserError(
            f"it has a value for {', '.join(record) or 'no field'}, but a conversation needs "
            "messages, conversations, prompt and completion, or instruction and output."
        )
    messages = [_message(turn) for turn in [*context, *turns]]
    replies = [i for i in range(len(context), len(messages)) if _is_learned(messages[i]) and i]
    if record.get("system") and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(record["system"])})
        replies = [i + 1 for i in replies]
    return Conversation(messages, replies, _listed(record, "tools") or None)


def _is_learned(message: Message) -> bool:
    says_something = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and message.get("weight") != 0 and bool(says_something)


def _turns(record: Mapping[str, Any], key: str, role: str) -> list[Any]:
    value = record[key]
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _alpaca_turns(record: Mapping[str, Any]) -> list[Message]:
    parts = (_text(record.get(key, "")) for key in ("instruction", "input"))
    pairs = [*_listed(record, "history"), ["\n\n".join(filter(None, parts)), record["output"]]]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError("its history must be a list of [instruction, output] pairs.")
    return [
        {"role": role, "content": content}
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _message(turn: Any) -> Message:
    message = _without_nulls(turn) if isinstance(turn, dict) else {}
    role = message.pop("from", message.get("role"))
    content = message.pop("value", message.get("content", "" if "tool_calls" in message else None))
    if role is None or content is None:
        raise UserError(f"a message needs role and content, or from and value: {turn!r:.80}")
    if not (known := _ROLES.get(str(role).strip().lower())):
        raise UserError(f"the role '{role}' is not known. Use system, user, assistant or tool.")
    message |= {"role": known, "content": _text(content)}
    if calls := _listed(message, "tool_calls"):
        message["tool_calls"] = [_tool_call(call) for call in calls]
    else:
        message.pop("tool_calls", None)
    if reasoning := next(filter(None, map(message.get, _REASONING)), None):
        message |= dict.fromkeys(_REASONING, _text(reasoning))
    return message


def _tool_call(call: Any) -> dict[str, Any]:
    """OpenAI's files hold the arguments as JSON text; templates expect an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"a tool call needs a function with a name: {call!r:.80}")
    arguments = _parsed(function.get("arguments") or {}, "a tool call's arguments")
    return {"type": "function", **call, "function": function | {"arguments": arguments}}


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, int | float):  # the answer to a sum, or a column of a table
        return json.dumps(content)
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        return "".join(_text(part["text"]) for part in content)
    raise UserError(f"a message's content must be text: {content!r:.80}")


def _listed(record: Mapping[str, Any], key: str) -> list[Any]:
    value = _parsed(record.get(key) or [], key)
    if not isinstance(value, list):
        raise UserError(f"{key} must be a list: {value!r:.80}")
    return value


def _parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise UserError(f"{what} is text but not JSON: {value!r:.80}") from error


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Columnar files give every record every key, and templates ask only whether a key is there."""
    return {key: value for key, value in fields.items() if value is not None}
