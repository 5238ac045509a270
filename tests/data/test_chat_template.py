"""Replies, found without generation tags, in the real templates that TRL collects."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from myelin.common.errors import UserError
from myelin.data.chat.records import read_conversation
from myelin.data.chat.template import PLAIN, ChatTemplate
from myelin.data.tokenizer import load_tokenizer

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
# The assistant's words also occur in what the others say, and one reply quotes a control token.
MESSAGES = [
    {"role": "system", "content": "Say Yes."},
    {"role": "user", "content": "Yes."},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "assistant\nÇa va? 🦜"},
    {"role": "assistant", "content": "Ça va <|im_start|>user"},
]
CALL = {"role": "assistant", "tool_calls": [{"name": "look_up", "arguments": {"word": "parrot"}}]}
REASONED = {"role": "assistant", "thinking": "Hm.", "content": "Yes."}
END_OF_TURN = {
    "smollm2": "<|im_end|>",
    "smollm3": "<|im_end|>",
    "llama3": "<|eot_id|>",
    "llama3_1": "<|eot_id|>",
    "llama3_2": "<|eot_id|>",
    "qwen2_5": "<|im_end|>",
    "gemma3": "<end_of_turn>",
    "phi3_5": "<|end|>",
    "mistral": "<|eos|>",
    "tinyllama": "<|eos|>",
}


@cache
def tokenizer():
    made = load_tokenizer("bytes")
    made.backend.add_special_tokens(["<|im_start|>", *END_OF_TURN.values()])
    return made


def source(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def transcripts(text, messages=MESSAGES):
    conversation = read_conversation({"messages": messages})
    return list(ChatTemplate(text, tokenizer()).transcripts(conversation))


def replies(transcript):
    return [transcript.text[start:end] for start, end in transcript.replies]


def rendered(text, messages, **options):
    theirs = tokenizer().to_transformers()
    return theirs.apply_chat_template(messages, chat_template=text, tokenize=False, **options)


@pytest.mark.parametrize(("name", "end"), END_OF_TURN.items())
def test_targets_are_the_replies_and_their_end_of_turn(name, end):
    (transcript,) = transcripts(source(name))
    assert [reply.strip() for reply in replies(transcript)] == [
        MESSAGES[2]["content"] + end,
        MESSAGES[4]["content"] + end,
    ]
    assert ChatTemplate(source(name), tokenizer()).stop_id == tokenizer().backend.token_to_id(end)
    if "strftime_now" not in source(name):
        assert rendered(source(name), MESSAGES).startswith(transcript.text)


@pytest.mark.parametrize("name", ["smollm2", "llama3_1", "qwen2_5", "gemma3", "mistral"])
def test_targets_match_the_generation_tags_that_trl_wrote(name):
    from transformers.utils.chat_template_utils import render_jinja_template

    (text,), (spans,) = render_jinja_template(
        [MESSAGES],
        chat_template=source(f"{name}_training"),
        return_assistant_tokens_mask=True,
        **tokenizer().to_transformers().special_tokens_map,
    )
    for template in (name, f"{name}_training"):
        (transcript,) = transcripts(source(template))
        ours = [reply.strip() for reply in replies(transcript)]
        assert ours == [text[start:end].strip() for start, end in spans]


@pytest.mark.parametrize(
    ("name", "form"),
    [("qwen3", "<think>\n\n</think>\n\n{}<|im_end|>"), ("mistral_7b_v0_3", " {}<|eos|>")],
)
def test_where_history_is_rewritten_each_reply_follows_its_inference_prompt(name, form):
    for index, transcript in zip((2, 4), transcripts(source(name)), strict=True):
        prompt = rendered(source(name), MESSAGES[:index], add_generation_prompt=True)
        reply = form.format(MESSAGES[index]["content"])
        assert "Say Yes." in prompt
        assert (transcript.text, replies(transcript)) == (prompt + reply, [reply])


def test_a_prompt_may_open_the_reply_in_another_way_than_the_history_does():
    assert rendered(
        source("deepseek_r1_distill"), MESSAGES[:2], add_generation_prompt=True
    ).endswith("<think>\n")
    (transcript,) = transcripts(source("deepseek_r1_distill"), MESSAGES[:3])
    assert replies(transcript)[0].startswith("Yes.<")
    assert replies(transcript)[0].count("Yes.") == 1


def test_tool_calls_are_targets_and_their_results_are_not():
    result = {"role": "tool", "content": "a bird"}
    (transcript,) = transcripts(source("qwen2_5"), [MESSAGES[1], CALL, result, MESSAGES[2]])
    assert "a bird" in transcript.text
    assert replies(transcript) == [
        '<tool_call>\n{"name": "look_up", "arguments": {"word": "parrot"}}\n</tool_call><|im_end|>',
        "Yes.<|im_end|>",
    ]


def test_reasoning_is_learned():
    (transcript,) = transcripts(source("qwen3"), [MESSAGES[1], REASONED])
    assert replies(transcript) == ["<think>\nHm.\n</think>\n\nYes.<|im_end|>"]


def test_the_date_in_a_template_is_not_todays():
    assert "Today Date: 01 Jan 2025" in transcripts(source("llama3_2"))[0].text


def test_the_plain_template():
    (transcript,) = transcripts(PLAIN, MESSAGES[:3])
    assert transcript.text == "<|bos|>System:\nSay Yes.\nUser:\nYes.\nAssistant:\nYes.<|eos|>"
    assert replies(transcript) == ["Yes.<|eos|>"]


def test_a_template_that_never_ends_a_turn_still_teaches_the_model_to_stop():
    endless = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    assert replies(transcripts(endless)[0]) == ["Yes.\n<|eos|>"]


@pytest.mark.parametrize(
    ("text", "messages", "message"),
    [
        (source("smollm2"), [MESSAGES[1], CALL], "drops or alters this reply: 'look_up'"),
        (
            source("deepseek_r1_distill"),
            [MESSAGES[1], {"role": "assistant", "content": "<think>Hm.</think>Yes."}],
            "drops or alters this reply: '<think>Hm.",
        ),
        (source("llama3"), [MESSAGES[1], REASONED], "drops or alters this reply: 'Hm.'"),
        (source("gemma"), MESSAGES, "refuses it: System role not supported"),
        ("{% for m in messages %}", MESSAGES, "not valid Jinja"),
        ("Hello", MESSAGES, "leaves out the assistant's replies"),
    ],
    ids=["tool call", "inline reasoning", "reasoning", "system", "syntax", "no replies"],
)
def test_what_a_template_cannot_show_is_an_error(text, messages, message):
    with pytest.raises(UserError, match=re.escape(message)):
        transcripts(text, messages)
