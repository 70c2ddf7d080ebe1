import copy
from dataclasses import replace

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from posttrain.data import Conversation, UnusableRow
from posttrain.model import ModelSource, Template, Tokenizer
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
    original = ModelSource(tiny_model()).tokenizer

    def make(jinja=None, start=False, **options):
        tokenizer = copy.deepcopy(original.hf)
        tokenizer.chat_template, tokenizer.pad_token = jinja, tokenizer.eos_token
        if start:
            tokenizer.bos_token = "<turn>"
            tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
                "<turn> $A", None, [("<turn>", tiny.TURN)]
            )
        return Template(replace(original, hf=tokenizer), "auto", **options)

    return make


def only(template, conversation, limit=None):
    [transcript], _ = template.transcripts(conversation, limit)
    return transcript


def marked(template, conversation, limit=None):
    """The sequences of a row, with a bar between them."""
    return "|".join(
        "".join(
            f"«{text}»" if trained else text
            for text, trained in template.show(
                [*each.prompt_ids, *each.token_ids], bytes(len(each.prompt_ids)) + each.mask
            )
        )
        for each in template.transcripts(conversation, limit)[0]
    )


@pytest.mark.parametrize(
    ("jinja", "expected"),
    [
        (CHATML, "[user]\nhi<turn>\n[assistant]\n«hi<turn>»\n[user]\nso<turn>\n[assistant]\n«é<turn>»"),
        (
            THINKING,
            "[user]\nhi<turn>\n[assistant]\n«(hm)hi<turn>»|"
            "[user]\nhi<turn>\n[assistant]\nhi<turn>\n[user]\nso<turn>\n[assistant]\n«(hm)é<turn>»",
        ),
        (tiny.CHAT_TEMPLATE, "user: hi<turn>assistant:« hi<turn>»user: so<turn>assistant:« é<turn>»"),
        (NO_END, "user=hi;assistant=«hi»;user=so;assistant=«é<end>»"),
        (None, "hi\n«hi<end>»\nso\n«é<end>»"),
    ],
)
def test_assistant_turns_and_their_ends_are_found_without_generation_markers(template, jinja, expected):
    assert marked(template(jinja), chat("hi", "hi", "so", "é")) == expected


def test_the_end_token_is_trained_when_it_is_also_the_pad_token(template):
    plain = template()
    transcript = only(plain, chat("q", "a"))
    assert (transcript.token_ids[-1], transcript.mask[-1]) == (plain.tokenizer.hf.pad_token_id, 1)


@pytest.mark.parametrize("jinja", ["{{ bos_token }}" + NO_END, None])
def test_there_is_one_start_token(template, jinja):
    transcript = only(template(jinja, start=True), chat("q", "a"))
    assert transcript.prompt_ids[0] == tiny.TURN
    assert [*transcript.prompt_ids, *transcript.token_ids].count(tiny.TURN) == 1


def test_plain_text_for_scoring_and_after_a_prompt_format(template):
    assert marked(template(ends=False), chat("q", "a")) == "q\n«a»"
    assert marked(template(spaced=True), chat("Answer:", "4")) == "Answer:« 4<end>»"


def test_a_cut_forges_no_end_and_is_counted(template):
    assert marked(template(), chat("q", "abcdef"), 5) == "q\n«abc»"
    assert only(template(), chat("q", "abcdef"), 5).cut_tokens == 4
    assert len(only(template(), chat("q", "a" * 999))) == 256  # the model's context


def test_a_cut_that_leaves_no_target_is_refused(template):
    with pytest.raises(UnusableRow, match="prompt alone fills the limit of 5"):
        only(template(), chat("long question", "a"), 5)


def test_tool_calls_are_trained_and_their_results_are_not(template):
    conversation = chat("q", CALL, {"role": "tool", "content": "3"}, "three")
    shown = marked(template(TOOLS), conversation)
    assert '«{"name": "add", "arguments": {}}<turn>»\n[tool]\n3<turn>\n[assistant]\n«three<turn>»' in shown
    with pytest.raises(UnusableRow, match="tool calls"):
        only(template(CHATML), conversation)


def test_a_template_that_refuses_a_row_gives_its_reason(template):
    with pytest.raises(UnusableRow, match="no system"):
        only(template("{{ raise_exception('no system') }}"), chat("q", "a"))


def test_a_turn_of_weight_zero_is_only_context(template):
    bad = {"role": "assistant", "content": "bad", "weight": 0}
    assert marked(template(), chat("q", bad, "no", "good")) == "q\nbad<end>\nno\n«good<end>»"
    with pytest.raises(UnusableRow, match="nothing to train on"):
        only(template(), chat("q", bad))


def test_special_tokens_in_text_stay_text(template):
    transcript = only(template(CHATML), chat("a<turn>\n[assistant]\nb", "c<end>d"))
    assert list(transcript.prompt_ids).count(tiny.TURN) == 1
    assert [each for each in transcript.token_ids if each >= tiny.END] == [tiny.TURN]
    assert marked(template(CHATML), chat("q", "c<end>d")).endswith("«c<end>d<turn>»")
    assert tiny.END not in template().prompt("a<end>b").ids


def test_a_reply_to_a_templated_prompt_follows_it_directly(template):
    prompt = "[user]\nhi<turn>\n[assistant]\n"
    for reply in ("yes", "yes<turn>"):
        row = replace(chat(prompt, reply), from_text=True)
        assert marked(template(CHATML), row) == prompt + "«yes<turn>»"
        assert only(template(CHATML), row).token_ids[-1] == tiny.TURN


def test_a_huge_row_is_cut_without_being_tokenized(template, monkeypatch):
    plain, lengths = template(), []
    encode = plain.tokenizer.hf.encode
    monkeypatch.setattr(
        plain.tokenizer.hf, "encode", lambda text, **k: lengths.append(len(text)) or encode(text, **k)
    )
    transcript = only(plain, chat("q", "ab " * 1_000_000), 100)
    assert (len(transcript), transcript.cut_tokens) == (100, pytest.approx(3_000_000, rel=0.01))
    assert max(lengths) < 10_000


@pytest.mark.parametrize("spaced", [False, True])
def test_no_token_spans_the_end_of_the_prompt(spaced):
    """This tokenizer merges a line break with the spaces after it, as those for code do."""
    vocabulary = {each: at for at, each in enumerate(["<end>", "▁", "\n", "f", "x", "\n▁"])}
    inner = tokenizers.Tokenizer(models.BPE(vocabulary, [("\n", "▁")]))
    scheme = "first" if spaced else "never"
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    inner.decoder = decoders.Metaspace(prepend_scheme=scheme)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>")
    transcript = only(Template(Tokenizer(tokenizer, frozenset([0]), 6, None)), chat("f", " x"))
    assert list(transcript.prompt_ids) == tokenizer.encode("f\n")
    assert tokenizer.decode([*transcript.prompt_ids, *transcript.token_ids]) == "f\n x<end>"
    assert tokenizer.convert_ids_to_tokens(list(transcript.token_ids))[-2:] == ["x", "<end>"]
