import json
import runpy

import pytest
import torch
from transformers import AutoTokenizer

import posttrain
from posttrain import UserError
from posttrain.commands import generate
from tests import tiny

ROWS = [{"id": f"r{n}", "prompt": f"Say {n % 4}"} for n in range(7)]


@pytest.fixture
def job(tiny_model, jsonl, tmp_path):
    return {
        "model": tiny_model(chat=True),
        "data": jsonl(ROWS),
        "out": tmp_path / "out.jsonl",
        "max_new_tokens": 6,
    }


def test_the_replies_are_those_of_transformers_and_sft_reads_them(job, tmp_path):
    result = posttrain.generate(**job, quant="none", system="Be brief.")
    lines, model = tiny.lines_of(job["out"]), tiny.plain(job["model"])
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    assert [(each["row"], each["columns"]) for each in lines] == list(enumerate(ROWS))
    for line, row in zip(lines, ROWS, strict=True):
        *prompt, reply = line["messages"]
        assert prompt == [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": row["prompt"]},
        ]
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
        drawn = model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :]
        assert reply == {"role": "assistant", "content": tokenizer.decode(drawn, skip_special_tokens=True)}
    assert result.cut_off == sum(each["finish_reason"] == "length" for each in lines) > 0
    assert posttrain.sft(model=job["model"], data=job["out"], out=tmp_path / "sft", steps=1).rows == 7


def test_a_stopped_job_resumes_to_the_same_file(job, tmp_path, monkeypatch):
    monkeypatch.setattr(generate, "BATCH", 4)
    posttrain.generate(**job | {"out": tmp_path / "whole.jsonl"}, samples=2)
    batches, draw = [], generate.draw_samples

    def interrupted(*arguments):
        batches.append(arguments[1])
        if len(batches) == 3:
            raise KeyboardInterrupt
        return draw(*arguments)

    monkeypatch.setattr(generate, "draw_samples", interrupted)
    with pytest.raises(KeyboardInterrupt):
        posttrain.generate(**job, samples=2)
    [unfinished] = tmp_path.glob(".out.*")
    unfinished.write_bytes(unfinished.read_bytes()[:-20])  # A kill may tear a line.
    posttrain.generate(**job, samples=2)
    assert job["out"].read_bytes() == (tmp_path / "whole.jsonl").read_bytes() and not unfinished.exists()
    assert len(batches) == 3 + 3
    assert len({json.dumps(each["messages"]) for each in tiny.lines_of(job["out"])}) == 14


def test_a_file_is_never_replaced(job):
    job["out"].write_text("mine")
    with pytest.raises(UserError, match="must be a new file"):
        posttrain.generate(**job)
    assert job["out"].read_text() == "mine"


def test_conversations_with_tools_are_judged_and_can_be_trained_on(job, tiny_agent, tmp_path):
    tools, code = (runpy.run_path(f"{tiny_agent}/{name}.py") for name in ("tools", "counter"))
    job |= {"model": tiny_agent, "max_new_tokens": 60, "samples": 2}
    result = posttrain.generate(**job, tools=[tools["double"]], reward=code["calls"])
    lines = tiny.lines_of(job["out"])
    assert [each["reward"] for each in lines] == code["calls"]([each["messages"][1:] for each in lines])
    assert result.reward > 0.5 and lines[0]["tools"][0]["function"]["name"] == "double"
    assert posttrain.check(job["out"], model=tiny_agent).usable >= 10
