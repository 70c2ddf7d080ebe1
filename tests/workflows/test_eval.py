import json
from math import comb
from statistics import fmean

import pytest
import torch
from transformers import AutoTokenizer

import posttrain
from posttrain import UserError
from posttrain.cli import main
from tests import tiny


def test_greedy_responses_are_generates(tiny_model, problems, tmp_path, capfd):
    flags = [
        "--quant",
        "none",
        "--limit",
        "3",
        "--max-new-tokens",
        "6",
        "--responses",
        str(tmp_path / "out.jsonl"),
    ]
    assert main(["eval", "--model", tiny_model(), "--data", str(problems), *flags, "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert result["rows"] == 3 and result["interval"][0] <= result["accuracy"] < result["interval"][1]
    plain, tokenizer = tiny.plain(tiny_model()), AutoTokenizer.from_pretrained(tiny_model())
    for row in map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()):
        ids = tokenizer.encode(row["prompt"])
        generated = plain.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :]
        assert row["response"] == tokenizer.decode(generated, skip_special_tokens=True)


def test_pass_at_k(tiny_model, problems, tmp_path):
    saved = tmp_path / "out.jsonl"
    result = posttrain.eval(model=tiny_model(), data=problems, samples=100, max_new_tokens=6, responses=saved)
    rows = [json.loads(line) for line in saved.read_text().splitlines()]
    counts = [sum(row["correct"] for row in rows[at : at + 100]) for at in range(0, 1000, 100)]
    assert result.accuracy == sum(counts) / 1000 > 0
    assert result.pass_at_k["8"] == pytest.approx(
        fmean(1 - comb(100 - count, 8) / comb(100, 8) for count in counts)
    )
    assert result.accuracy == posttrain.grade(saved).accuracy
    with pytest.raises(UserError, match="must be a new file"):
        posttrain.eval(model=tiny_model(), data=problems, responses=saved)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_run_folder_is_judged_at_the_bits_that_it_trained(job, problems, lora_rank):
    trained = posttrain.rl(**job | {"quant": "w4a8", "eval_data": problems, "lora_rank": lora_rank})
    result = posttrain.eval(model=job["out"], data=problems, max_new_tokens=8)
    assert (result.quant, result.accuracy, result.no_answer) == (
        "w4a8",
        trained.held_out.after,
        trained.held_out.no_answer,
    )


def test_several_benchmarks_each_count_the_same(tiny_model, jsonl, tmp_path):
    (tmp_path / "r.py").write_text("def f(completions, right, **kwargs):\n    return right")
    one = jsonl([{"question": f"{n}?", "right": int(n < 1)} for n in range(4)], "one.jsonl")
    other = jsonl([{"question": "Sure?", "right": 1}], "other.jsonl")
    result = posttrain.eval(
        model=tiny_model(), data=[one, other], reward=f"{tmp_path}/r.py:f", max_new_tokens=1
    )
    assert [(each.rows, each.accuracy) for each in result.benchmarks] == [(4, 0.25), (1, 1)]
    assert (result.rows, result.accuracy) == (5, 0.625)
    assert result.interval[0] < 0.625 < result.interval[1] < 1


def test_multiple_choice_is_lettered_and_has_a_majority_baseline(tiny_model, jsonl, tmp_path):
    data = jsonl(
        {"question": "Pet?", "choices": ["cat", "dog"], "answer": gold} for gold in (1, "dog", "B", 0)
    )
    result = posttrain.eval(model=tiny_model(), data=data, max_new_tokens=1, responses=tmp_path / "out.jsonl")
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert lines[0]["prompt"] == "Pet?\nA. cat\nB. dog\nAnswer with the letter."
    assert ([line["answer"] for line in lines], result.benchmarks[0].majority) == (["B", "B", "B", "A"], 0.75)
