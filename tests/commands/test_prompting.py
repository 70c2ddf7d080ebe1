"""Every command shows the model a row in the same way, and a run remembers that way."""

import json
import logging
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import posttrain
from posttrain.data import Dataset
from tests.tiny import lines_of

TEMPLATE = (
    "{{ strftime_now('%Y-%m-%d') }} {{ tools | tojson if tools }}{{ mood }}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<turn>{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)
TOOLS = [{"name": "add"}]


@pytest.fixture
def model(tiny_model, tmp_path):
    folder = tmp_path / "model"
    posttrain.Policy.load(tiny_model(), "none").save(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def prompts(monkeypatch, model):
    """The text of every prompt that reaches the sampler from here on."""
    from posttrain.sampler import Sampler

    seen, sample, tokenizer = [], Sampler.generate, AutoTokenizer.from_pretrained(model)

    def recording(self, ids, *arguments, **options):
        seen.extend(text for text in map(tokenizer.decode, ids) if text.endswith("[assistant]"))
        return sample(self, ids, *arguments, **options)

    monkeypatch.setattr(Sampler, "generate", recording)
    return seen


def test_a_run_is_prompted_as_it_was_trained_by_every_command(model, jsonl, tmp_path, prompts):
    data, run = jsonl([{"question": "1?", "answer": "1", "tools": TOOLS}]), tmp_path / "run"
    way = {"system": "Be kind.", "template_kwargs": {"mood": "calm"}, "prompt_format": "Q: {question}"}
    sizes = {"steps": 1, "prompts_per_step": 1, "group_size": 2, "max_new_tokens": 2}
    posttrain.rl(model=model, data=data, out=run, template_date="2001-02-03", **way, **sizes)
    posttrain.eval(model=run, data=data, max_new_tokens=2)
    expected = f"2001-02-03 {json.dumps(TOOLS)}calm[system]Be kind.<turn>[user]Q: 1?<turn>[assistant]"
    assert prompts == [expected] * 2
    assert posttrain.check(data, model=run).view[0].text == expected
    posttrain.Policy.load(run).sample([[{"role": "user", "content": "Hi"}]], max_new_tokens=1)
    assert prompts[-1] == "2001-02-03 calm[system]Be kind.<turn>[user]Hi<turn>[assistant]"


def test_a_run_fixes_the_date_that_its_template_shows(model, jsonl, tmp_path):
    posttrain.sft(
        model=model, data=jsonl([{"prompt": "a", "completion": "b"}]), out=tmp_path / "run", steps=1
    )
    assert "template_date" in (tmp_path / "run" / "config.toml").read_text()


def test_a_rows_own_system_turn_and_options_win(model, jsonl):
    row = {"system": "Own.", "prompt": "a", "completion": "b", "chat_template_kwargs": {"mood": "glad"}}
    shown = posttrain.check(jsonl([row]), model=model, system="Other.", template_kwargs='{"mood": "calm"}')
    assert shown.view[0].text.endswith(" glad[system]Own.<turn>[user]a<turn>[assistant]")


def test_a_remembered_format_that_the_data_cannot_fill_is_dropped_with_a_warning(job, jsonl, caplog):
    data = jsonl([{"question": "1?", "topic": "sums", "answer": "1"}], "train.jsonl")
    posttrain.rl(**job | {"data": data, "prompt_format": "{topic}: {question}", "steps": 1})
    assert posttrain.eval(model=job["out"], data=job["data"], max_new_tokens=1).rows == 10
    assert "lacks its columns" in caplog.text


def test_what_a_row_holds_and_the_model_is_not_shown_is_counted(tiny_model, jsonl, tmp_path, caplog):
    reply = {"role": "assistant", "content": "b", "reasoning_content": "why"}
    chat = {"messages": [{"role": "user", "content": "a"}, reply], "tools": TOOLS}
    data = jsonl([chat, chat | {"note": "x"}, chat | {"tools": None, "note": ""}])
    posttrain.sft(model=tiny_model(), data=data, out=tmp_path / "run", steps=1)
    said = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert said == [
        f"In 2 of 3 rows (first: {data} line 1), the template does not show the tools.",
        f"In 3 of 3 rows (first: {data} line 1), the template does not show an assistant's reasoning.",
        f"{data}: the model is not shown these columns: 'note' (1 row).",
    ]


@pytest.mark.parametrize("command", ["rl", "sft"])
def test_rows_past_check_rows_are_tokenized_only_when_drawn(command, job, jsonl, monkeypatch, caplog):
    rows = [{"question": f"{n} + 1 =", "answer": str(n + 1)} for n in range(2000)]
    rows[12]["question"] = ""
    fetched, row = [], Dataset.row
    monkeypatch.setattr(Dataset, "row", lambda self, index: fetched.append(index) or row(self, index))
    settings = {
        "model": job["model"],
        "data": jsonl(rows),
        "out": job["out"],
        "check_rows": 10,
        "shuffle": False,
    }
    sizes = {"prompts_per_step": 8, "group_size": 2, "max_new_tokens": 2} if command == "rl" else {}
    getattr(posttrain, command)(**settings, **sizes, steps=1)
    getattr(posttrain, command)(**settings, **sizes, steps=2)
    assert {each for each in fetched if each < 1000} <= set(range(17))
    assert "line 13, and any more like it: empty prompt" in caplog.text
    if command == "rl":
        drawn = [each["prompt"] for each in lines_of(Path(job["out"], "samples.jsonl"))[::2]]
        assert drawn == [f"{n} + 1 =" for n in range(17) if n != 12]


def test_a_limit_stops_the_reading(job, jsonl):
    data = jsonl([{"question": "q", "answer": "1"}] * 200)
    data.write_text(data.read_text() + "not JSON\n")
    assert posttrain.rl(**job | {"data": data, "limit": 4, "steps": 1}).steps == 1
