import copy
from dataclasses import replace

import pytest
from tokenizers import processors

from posttrain.data import Conversation, UnusableRow
from posttrain.models import ModelSource, Template
from tests import tiny

CHATML = (
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}<turn>\n{% endfor %}"
    "{{ '[assistant]\n' if add_generation_prompt }}"
)
# Like Qwen3's, it shows an empty thought in the last turn alone, so no shorter chat is a prefix of a longer.
THINKING = CHATML.replace(
    "{{ m.content }}", "{{ '(hm)' if loop.last and m.role == 'assistant' }}{{ m.content }}"
)
NO_END = (
    "{% for m in messages %}{{ m.role }}={{ m.content | trim }};{% endfor %}{{ 'assistant=' if "
    "add_generation_prompt }}"
)
TOOLS = CHATML.replace(
    "<turn>", "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<turn>"
)
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    messages = [
        {"role": role, "content": turn} if isinstance(turn, str) else turn
        for role, turn in zip(roles, turns, strict=False)
    ]
    return Conversation(messages, [], 0, "here")


@pytest.fixture
def template(tiny_model):
    original = ModelSource(tiny_model()).tokens

    def make(jinja=None, start=False, **options):
        tokenizer = copy.deepcopy(original.tokenizer)
        tokenizer.chat_template, tokenizer.pad_token = jinja, tokenizer.eos_token
        if start:
            tokenizer.bos_token = "<turn>"
            tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
                "<turn> $A", None, [("<turn>", tiny.TURN)]
            )
        return Template(replace(original, tokenizer=tokenizer), "auto", **options)

    return make


def marked(template, conversation, limit=None):
    return "".join(
        f"«{text}»" if trained else text
        for text, trained in template.show(template.transcript(conversation, limit))
    )


@pytest.mark.parametrize(
    ("jinja", "expected"),
    [
        (CHATML, "[user]\nhi<turn>\n[assistant]\n«hi<turn>»\n[user]\nso<turn>\n[assistant]\n«é<turn>»"),
        (THINKING, "[user]\nhi<turn>\n[assistant]\n«hi<turn>»\n[user]\nso<turn>\n[assistant]\n«(hm)é<turn>»"),
        (tiny.CHAT_TEMPLATE, "user: hi<turn>assistant:« hi<turn>»user: so<turn>assistant:« é<turn>»"),
        (NO_END, "user=hi;assistant=«hi»;user=so;assistant=«é<end>»"),
        (None, "hi\n«hi<end>»\nso\n«é<end>»"),
    ],
)
def test_assistant_turns_and_their_ends_are_found_without_generation_markers(template, jinja, expected):
    assert marked(template(jinja), chat("hi", "hi", "so", "é")) == expected


def test_the_end_token_is_trained_when_it_is_also_the_pad_token(template):
    plain = template()
    transcript = plain.transcript(chat("q", "a"))
    assert (transcript.token_ids[-1], transcript.trained[-1]) == (plain.tokens.tokenizer.pad_token_id, 1)


@pytest.mark.parametrize("jinja", ["{{ bos_token }}" + NO_END, None])
def test_there_is_one_start_token(template, jinja):
    transcript = template(jinja, start=True).transcript(chat("q", "a"))
    assert transcript.prompt_ids[0] == tiny.TURN
    assert [*transcript.prompt_ids, *transcript.token_ids].count(tiny.TURN) == 1


def test_plain_text_for_scoring_and_after_a_prompt_format(template):
    assert marked(template(ends=False), chat("q", "a")) == "q\n«a»"
    assert marked(template(spaced=True), chat("Answer:", "4")) == "Answer:« 4<end>»"


def test_a_cut_forges_no_end_and_is_counted(template):
    assert marked(template(), chat("q", "abcdef"), 5) == "q\n«abc»"
    assert template().transcript(chat("q", "abcdef"), 5).cut == 4
    assert len(template().transcript(chat("q", "a" * 999))) == 256  # the model's context


def test_a_cut_that_leaves_no_target_is_refused(template):
    with pytest.raises(UnusableRow, match="prompt alone fills the limit of 5"):
        template().transcript(chat("long question", "a"), 5)


def test_tool_calls_are_trained_and_their_results_are_not(template):
    conversation = chat("q", CALL, {"role": "tool", "content": "3"}, "three")
    shown = marked(template(TOOLS), conversation)
    assert '«{"name": "add", "arguments": {}}<turn>»\n[tool]\n3<turn>\n[assistant]\n«three<turn>»' in shown
    with pytest.raises(UnusableRow, match="tool calls"):
        template(CHATML).transcript(conversation)


def test_a_template_that_refuses_a_row_gives_its_reason(template):
    with pytest.raises(UnusableRow, match="no system"):
        template("{{ raise_exception('no system') }}").transcript(chat("q", "a"))


def test_a_turn_of_weight_zero_is_only_context(template):
    bad = {"role": "assistant", "content": "bad", "weight": 0}
    assert marked(template(), chat("q", bad, "no", "good")) == "q\nbad<end>\nno\n«good<end>»"
    with pytest.raises(UnusableRow, match="nothing to train on"):
        template().transcript(chat("q", bad))
