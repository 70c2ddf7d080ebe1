import json
from math import comb
from statistics import fmean

import pytest
import torch
from scipy import stats
from transformers import AutoTokenizer

import posttrain
from posttrain import UserError
from posttrain.cli import main
from tests import tiny
from tests.jobs import full_disk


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
    assert [(each.rows, each.reward) for each in result.benchmarks] == [(4, 0.25), (1, 1)]
    assert (result.rows, result.reward) == (5, 0.625)
    assert result.reward_interval[0] < 0.625 < result.reward_interval[1] < 1
    assert (result.accuracy, result.interval, result.pass_at_k) == (None, None, {})
    assert str(result).startswith("Reward on 5 problems: 0.625 (90% interval")
    assert "ccuracy" not in str(result)


def test_reward_leads_and_accuracy_is_of_the_rows_with_answers(tiny_model, jsonl, tmp_path):
    (tmp_path / "r.py").write_text(
        "def points(completions, points): return points\n"
        "def half(completions): return [0.5] * len(completions)"
    )
    points = [5, 7, 30, 2]
    rows = [{"question": f"{n}?", "points": n, "answer": "1234" if n < 6 else None} for n in points]
    result = posttrain.eval(
        model=tiny_model(),
        data=jsonl(rows),
        reward=[f"{tmp_path}/r.py:points", f"{tmp_path}/r.py:half"],
        reward_weight=[1, -2],
        max_new_tokens=1,
        responses=tmp_path / "out.jsonl",
    )
    assert (result.reward, result.rewards) == (10, {"points": 11, "half": 0.5})
    expected = stats.ttest_1samp([n - 1 for n in points], 0).confidence_interval(0.9)
    assert result.reward_interval == pytest.approx(tuple(expected))
    assert (result.accuracy, result.correct) == (0, [0, None, None, 0])
    reward, _, _, accuracy, *_ = str(result).splitlines()
    assert reward.startswith("Reward on 4 problems: 10.000")
    assert accuracy.startswith("Accuracy on 2 problems: 0.0%") and "--match math" in accuracy
    line = tiny.lines_of(tmp_path / "out.jsonl")[1]
    assert (line["reward"], line["rewards"], line["correct"]) == (6, {"points": 7, "half": 0.5}, None)


def test_a_full_disk_loses_neither_the_result_nor_the_next_try(tiny_model, problems, tmp_path, caplog):
    (folder := tmp_path / "kept").mkdir()
    settings = {"model": tiny_model(), "data": problems, "samples": 100, "max_new_tokens": 1}
    with full_disk(100_000):
        result = posttrain.eval(**settings, responses=folder / "out.jsonl")
    assert "Free some space" in result.responses_error and result.responses_error in caplog.text
    assert not list(folder.iterdir())
    again = posttrain.eval(**settings, responses=folder / "out.jsonl")
    assert (again.accuracy, again.responses_error) == (result.accuracy, None)
    assert len(tiny.lines_of(folder / "out.jsonl")) == 1000


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": 1e39}, "--temperature .* 100"),
        ({"max_new_tokens": 10**20}, "--max-new-tokens .* 1000000"),
        ({"samples": 10**6}, "--samples .* 4096"),
        ({"top_k": 2**70}, "--top-k .* 1000000"),
        ({"reward_timeout": 1e300}, "--reward-timeout .* 86400"),
        ({"reward_timeout": 0}, "--reward-timeout .* greater than 0"),
        ({"reward": "r.py", "reward_weight": float("nan")}, "--reward-weight"),
        ({"reward": ["a.py", "b.py"], "reward_weight": 2}, "one --reward-weight for each"),
        ({"reward_weight": 2}, "one --reward-weight for each"),
    ],
    ids=str,
)
def test_absurd_numbers_are_refused_before_anything_is_read(settings, message):
    with pytest.raises(UserError, match=message):
        posttrain.eval(model="absent", data="absent", **settings)


def test_multiple_choice_is_lettered_and_has_a_majority_baseline(tiny_model, jsonl, tmp_path):
    data = jsonl(
        {"question": "Pet?", "choices": ["cat", "dog"], "answer": gold} for gold in (1, "dog", "B", 0)
    )
    result = posttrain.eval(model=tiny_model(), data=data, max_new_tokens=1, responses=tmp_path / "out.jsonl")
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert lines[0]["prompt"] == "Pet?\nA. cat\nB. dog\nAnswer with the letter."
    assert ([line["answer"] for line in lines], result.benchmarks[0].majority) == (["B", "B", "B", "A"], 0.75)
