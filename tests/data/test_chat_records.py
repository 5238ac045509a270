"""Every layout of a record gives the same conversation."""

import json

import pytest

from myelin.common.errors import UserError
from myelin.data.chat.records import is_chat, read_conversation


def said(role, content, **more):
    return {"role": role, "content": content, **more}


SYSTEM, USER, REPLY = (
    said("system", "Be brief."),
    said("user", "Add\n\n1, 2"),
    said("assistant", "3"),
)
LAYOUTS = {
    "messages": {"messages": [SYSTEM, USER, REPLY], "id": 7},
    "in a table's cell": {"messages": json.dumps([SYSTEM, USER, REPLY])},
    "with a table's nulls": {
        "messages": [m | {"tool_calls": None, "weight": None} for m in (SYSTEM, USER, REPLY)],
        "tools": None,
    },
    "in parts": {"messages": [SYSTEM, USER, said("assistant", [{"type": "text", "text": "3"}])]},
    "sharegpt": {
        "system": "Be brief.",
        "conversations": [
            {"from": "Human ", "value": "Add\n\n1, 2"},
            {"from": "gpt", "value": "3"},
        ],
    },
    "prompt": {"system": "Be brief.", "prompt": "Add\n\n1, 2", "completion": "3"},
    "a spreadsheet's": {"System": "Be brief.", "Prompt": "Add\n\n1, 2", "Completion": "3"},
    "prompt as messages": {"prompt": [SYSTEM, USER], "completion": [REPLY]},
    "alpaca": {"system": "Be brief.", "instruction": "Add", "input": "1, 2", "output": 3},
    "alpaca without input": {
        "system": "Be brief.",
        "instruction": "Add\n\n1, 2",
        "input": "",
        "output": "3",
        "text": "the same, in Alpaca's own prompt",
    },
}


@pytest.mark.parametrize("record", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(record):
    assert is_chat(record)
    conversation = read_conversation(record)
    assert (conversation.messages, conversation.replies) == ([SYSTEM, USER, REPLY], [2])


def test_text_is_not_chat():
    assert not is_chat({"text": "Once", "prompt": "Write a story"})


@pytest.mark.parametrize(
    ("record", "replies"),
    [
        ({"messages": [USER, REPLY, USER, REPLY, USER]}, [1, 3]),
        ({"messages": [USER, REPLY | {"weight": 0}, USER, REPLY | {"weight": 1}]}, [3]),
        ({"messages": [USER, said("assistant", " "), USER, REPLY]}, [3]),
        ({"messages": [REPLY, USER, REPLY]}, [2]),
        ({"prompt": [USER, REPLY, USER], "completion": [REPLY]}, [3]),
        ({"instruction": "b", "output": "B", "history": [["a", "A"]]}, [1, 3]),
        ({"messages": []}, []),
    ],
)
def test_which_messages_are_learned(record, replies):
    assert read_conversation(record).replies == replies


def test_tool_calls_take_the_form_that_templates_expect():
    call = {"id": "1", "function": {"name": "add", "arguments": '{"a": 1}'}}
    record = {"messages": [USER, said("assistant", None, tool_calls=[call])], "tools": '[{"a": 1}]'}
    conversation = read_conversation(record)
    assert (conversation.replies, conversation.tools) == ([1], [{"a": 1}])
    assert conversation.messages[1]["tool_calls"] == [
        {"id": "1", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    ]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "completion": None}, "a value for prompt, but a conversation needs"),
        ({"messages": "hello"}, "messages is text but not JSON"),
        ({"messages": USER}, "messages must be a list"),
        ({"messages": ["hello"]}, "a message needs role and content"),
        ({"messages": [{"role": "user", "text": "a"}]}, "a message needs role and content"),
        ({"messages": [said("asistant", "a")]}, "the role 'asistant' is not known"),
        ({"messages": [said("user", [{"type": "image"}])]}, "content must be text"),
        ({"messages": [said("assistant", "", tool_calls=[{}])]}, "a function with a name"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "history must be a list of"),
    ],
)
def test_mistakes_are_named(record, message):
    with pytest.raises(UserError, match=message):
        read_conversation(record)
