import numpy as np
import pytest

import posttrain
from posttrain import UserError
from tests import tiny

SAMPLING = {"samples": 6, "max_new_tokens": 3, "top_k": 2}


def passes_its_share(completions, passes, **_):
    return [float(at % 6 < count) for at, count in enumerate(passes)]


def test_the_pass_rate_is_that_of_eval_and_resumes(tiny_model, jsonl, tmp_path):
    questions = [{"question": f"What is {n}?"} for n in range(4)]
    job = {"model": tiny_model(), **SAMPLING, "max_new_tokens": 1, "top_k": 3}
    posttrain.generate(**job, data=jsonl(questions), out=tmp_path / "drawn.jsonl")
    drawn = [line["messages"][-1]["content"] for line in tiny.lines_of(tmp_path / "drawn.jsonl")]
    rows = [row | {"answer": max(drawn[6 * at :][:6], key=str.isalpha)} for at, row in enumerate(questions)]
    job |= {"data": jsonl(rows), "match": "exact"}
    posttrain.eval(**job, responses=tmp_path / "graded.jsonl")
    expected = np.reshape(
        [line["correct"] for line in tiny.lines_of(tmp_path / "graded.jsonl")], (4, 6)
    ).mean(1)
    posttrain.score(**job, metrics="pass_rate", out=tmp_path / "scores", limit=2)
    posttrain.score(model=job["model"], data=job["data"], metrics="pass_rate", out=tmp_path / "scores")
    assert [line["pass_rate"] for line in tiny.lines_of(tmp_path / "scores/scores.jsonl")] == [*expected]
    assert ((expected > 0) & (expected < 1)).any()
    result = posttrain.select(tmp_path / "scores", rows=4, out=tmp_path / "chosen.jsonl")
    assert result.by == "pass_rate"
    assert np.diff(np.abs(expected[result.selected] - 0.5)).min() > -1e-9
    with pytest.raises(UserError, match="--samples was 6"):
        posttrain.score(**job | {"samples": 4}, metrics="pass_rate", out=tmp_path / "scores")
    with pytest.raises(UserError, match="an --out of its own"):
        posttrain.score(**job, metrics="ifd", out=tmp_path / "scores")


def test_with_a_reward_problems_need_no_answers_and_go_by_its_spread(tiny_model, jsonl, tmp_path, caplog):
    rows = [{"prompt": f"Go {count}", "passes": count} for count in (0, 1, 3, 6, 4)]
    job = {"model": tiny_model(), "data": jsonl(rows), "metrics": "pass_rate", "out": tmp_path / "scores"}
    assert posttrain.score(**job, **SAMPLING, reward=passes_its_share).missing == {"pass_rate": 0}
    line = tiny.lines_of(tmp_path / "scores/scores.jsonl")[2]
    assert (line["pass_rate"], line["mean_reward"], line["reward_std"]) == (None, 0.5, 0.5)
    result = posttrain.select(tmp_path / "scores", rows=4, out=tmp_path / "chosen.jsonl")
    assert tiny.lines_of(result.out)[:3] == [rows[2], rows[4], rows[1]]
    assert "1 of the chosen problems" in caplog.text
