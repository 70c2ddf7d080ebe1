"""Properties of the path from a row to tokens, on the chat templates of real models, which TRL ships."""

import functools
import json
import re
from datetime import date
from importlib.util import find_spec
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from posttrain.data import Conversation, UnusableRow
from posttrain.model import Template, Tokenizer
from tests import tiny

if not (TRL := find_spec("trl")):
    pytest.skip("needs TRL, for its templates", allow_module_level=True)

FOLDER = Path(TRL.origin).parent / "chat_templates"
NEED_PARTS = ("idefics", "llava", "smolvlm")  # These take only a vision-language model's lists of parts.
EVERY = [
    path.stem
    for path in sorted(FOLDER.glob("*.jinja"))
    if "training" not in path.stem and not path.stem.startswith(NEED_PARTS)
]
COMMON = ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_2", "gemma3", "gptoss", "deepseek_r1_distill", "phi3"]
TOOL = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "The time of high tide.",
        "parameters": {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}},
    },
}


@functools.cache
def tokens_for(name):
    jinja = (FOLDER / f"{name}.jinja").read_text()
    inner = tokenizers.Tokenizer(
        models.BPE({character: i for i, character in enumerate(tiny.CHARACTERS)}, [])
    )
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    found = re.findall(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]", jinja)
    inner.add_special_tokens(["<s>", "</s>", *sorted(set(found))])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=jinja
    )
    return Tokenizer(tokenizer, frozenset([tokenizer.eos_token_id]), len(tokenizer), None)


def trained_turns(template, transcripts):
    """Each run of trained text, with all the text before it."""
    for each in transcripts:
        before, mask = "", bytes(len(each.prompt_ids)) + each.mask
        for text, trained in template.show([*each.prompt_ids, *each.token_ids], mask):
            if trained:
                yield before, text
            before += text


@st.composite
def chats(draw):
    """Every piece of text is unique, so that finding it proves that it was kept."""
    count = iter(range(100))

    def text(kind):
        edges = st.sampled_from(["", "", "    ", "\n", "\xa0"])
        middle = draw(st.sampled_from(["", " é", ' "so"', " </s> <s>", "\r\n\tx", " {{ x }}", " 3.0"]))
        return f"{draw(edges)}{kind}{next(count)}{middle}.{draw(edges)}"

    def reply(**fields):
        style = draw(st.sampled_from(["none", "reasoning_content", "thinking", "inline"]))
        if style in ("reasoning_content", "thinking"):
            return {"role": "assistant", style: f"thought{next(count)}", **fields}
        if style == "inline" and fields["content"]:
            fields["content"] = f"<think>\nthought{next(count)}\n</think>\n\nanswer{next(count)}"
        return {"role": "assistant", **fields}

    messages, tools = [], []
    if draw(st.booleans()):
        messages.append({"role": "system", "content": text("rule")})
    for _ in range(draw(st.integers(1, 3))):
        messages.append({"role": "user", "content": text("question")})
        if draw(st.integers(0, 3)) == 0:
            function = {"name": "tide", "arguments": {"port": f"port{next(count)}"}}
            messages.append(
                reply(content="", tool_calls=[{"id": "abcdefghi", "type": "function", "function": function}])
            )
            messages.append(
                {"role": "tool", "name": "tide", "tool_call_id": "abcdefghi", "content": text("result")}
            )
            tools = [TOOL]
        messages.append(reply(content=text("answer")))
    return Conversation(messages, tools, 0, "here")


def rendered(tokenizer, messages, tools, **options):
    try:
        return tokenizer.apply_chat_template(messages, tools=tools or None, tokenize=False, **options)
    except (TemplateError, TypeError):
        return None


def check_nothing_is_lost_in_silence(name, chat):
    tokens = tokens_for(name)
    template, tokenizer = Template(tokens), tokens.hf
    try:
        transcripts, notes = template.transcripts(chat)
    except UnusableRow:
        # A row is left out only if transformers cannot render it either, or drops a tool call.
        whole = rendered(tokenizer, chat.messages, chat.tools)
        assert whole is None or not all(each in whole for each in re.findall(r"port\d+", str(chat.messages)))
        return
    turns, said = list(trained_turns(template, transcripts)), " ".join(notes)
    replies = [(at, each) for at, each in enumerate(chat.messages) if each["role"] == "assistant"]
    assert len(turns) == len(replies)
    for (before, trained), (at, reply) in zip(turns, replies, strict=True):
        assert rendered(tokenizer, chat.messages[:at], chat.tools, add_generation_prompt=True) in (
            before,
            None,
        )
        assert reply["content"].rpartition("</think>\n\n")[2] in trained
        assert all(each in trained for each in re.findall(r"port\d+", str(reply)))
        assert all(each in trained or "reasoning" in said for each in re.findall(r"thought\d+", str(reply)))
        assert not re.search(r"(question|rule|result)\d", trained)
    everything = "".join(before + trained for before, trained in turns)
    for message in chat.messages:
        written = message["content"]
        if message["role"] != "assistant" and written not in everything:
            assert (
                f"by the {message['role']}" in said or json.dumps(written, ensure_ascii=False) in everything
            )
    assert not chat.tools or "high tide" in everything or "the tools" in said
    # The users' "<s>" is text, so only the template can have put start tokens in.
    for each in transcripts:
        assert [*each.prompt_ids, *each.token_ids].count(tokenizer.bos_token_id) <= 1


@pytest.mark.parametrize("name", COMMON)
@settings(max_examples=15)
@given(chat=chats())
def test_each_turn_is_trained_after_its_own_prompt_and_nothing_is_lost_in_silence(name, chat):
    check_nothing_is_lost_in_silence(name, chat)


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY)
@settings(max_examples=12)
@given(chat=chats())
def test_the_same_on_every_template(name, chat):
    check_nothing_is_lost_in_silence(name, chat)


def test_a_prompt_is_what_transformers_gives_with_its_tools_system_and_options():
    tokens, user = tokens_for("qwen3"), [{"role": "user", "content": "Tide?"}]
    template = Template(tokens, system="Be brief.", kwargs={"enable_thinking": True})
    expected = tokens.hf.apply_chat_template(
        [{"role": "system", "content": "Be brief."}, *user],
        tools=[TOOL],
        enable_thinking=False,
        add_generation_prompt=True,
        return_dict=False,
    )
    assert template.prompt(user, [TOOL], {"enable_thinking": False}).ids == expected


def test_a_template_is_told_the_day_of_the_run():
    prompt = Template(tokens_for("llama3_2"), today=date(2001, 2, 3)).prompt("Hello")
    assert "Today Date: 03 Feb 2001" in tokens_for("llama3_2").decode(prompt.ids)


@pytest.mark.parametrize("name", COMMON)
def test_a_templated_prompt_is_used_as_it_is(name):
    tokenizer, user = tokens_for(name).hf, [{"role": "user", "content": "Tide?"}]
    text = tokenizer.apply_chat_template(user, add_generation_prompt=True, tokenize=False)
    prompt = Template(tokens_for(name)).prompt(text)
    assert (prompt.prompt, prompt.ids) == (text, tokenizer.encode(text, add_special_tokens=False))
    assert "already templated" in prompt.notes[0]
    assert prompt.opens_thought == (name in ("qwen3_5_think", "deepseek_r1_distill"))
