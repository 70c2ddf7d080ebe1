"""With `--reward`, the user's reward is the measure of a run, and its faults never cost the run."""

import logging
from pathlib import Path
from statistics import fmean

import pytest
from scipy import stats

import posttrain
from posttrain import UserError
from posttrain.rewards import worker
from posttrain.train.rl import RLTrainer
from tests.jobs import outcome
from tests.tiny import lines_of

SOURCE = """
import os, signal, time

def grows(completions, level, trainer_state, **kwargs):
    factor = 1 + trainer_state.global_step
    return [each * factor + len(text) / 1e6 for each, text in zip(level, completions)]

def bonus(completions, extra, **kwargs):
    return extra

def dies(completions, trainer_state, **kwargs):
    if trainer_state.global_step >= 1:
        raise ConnectionError("the judge is down")
    return list(map(len, completions))

def stalls(completions, trainer_state, **kwargs):
    if str(trainer_state.global_step) == os.environ.get("STALL_AFTER"):
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(1000)
    return [sum(map(ord, text)) % 7 for text in completions]
"""
LEVELS = [1, 4, 2, 9, 5, 3]


@pytest.fixture
def job(job, jsonl, tmp_path):
    """On rows with no gold answers, of which only the last has `extra`."""
    (tmp_path / "own.py").write_text(SOURCE)
    rows = [{"question": f"{n}?", "level": n} | ({"extra": 10} if n == 3 else {}) for n in LEVELS]
    return job | {"data": jsonl(rows), "shuffle": False}


@pytest.fixture
def own(tmp_path):
    return lambda name: f"{tmp_path / 'own.py'}:{name}"


def test_held_out_reward_leads_the_summary_the_log_the_report_and_the_card(job, own, tmp_path, caplog):
    caplog.set_level(logging.INFO, "posttrain")
    rewards = {"reward": [own("grows"), own("bonus")], "reward_weight": [1, 0.5]}
    result = posttrain.rl(**job | rewards | {"eval_data": job["data"]})

    held, expected = (
        result.held_out,
        stats.ttest_rel([3 * n for n in LEVELS], LEVELS).confidence_interval(0.9),
    )
    assert (held.reward.before, held.reward.after) == pytest.approx((4 + 5 / 6, 12 + 5 / 6), abs=1e-4)
    assert held.reward.interval == pytest.approx(tuple(expected), abs=1e-4)
    assert (held.before, held.after, held.interval, held.rewards["bonus"]) == (None, None, None, (10, 10))
    change = f"+8.000 (90% paired interval {expected.low:+.3f} to {expected.high:+.3f})"
    assert str(result).startswith(
        f"Held-out reward: 4.833 before, 12.833 after, on 6 problems.\nChange: {change}"
    )
    assert "Held-out reward at step 2: 12.833" in caplog.text and change in caplog.text
    assert "ccuracy" not in str(result) + caplog.text

    _, first, last = lines_of(job["out"] / "metrics.jsonl")
    assert (first["rewards/bonus"], last["rewards/bonus"], last["eval_rewards/bonus"]) == (None, 10, 10)
    assert first["rewards/grows"] == pytest.approx(fmean(LEVELS[:3]), abs=1e-4)
    assert (last["accuracy"], last["eval_accuracy"]) == (None, None)
    sample = lines_of(job["out"] / "samples.jsonl")[-1]
    assert sample["rewards"] == pytest.approx({"grows": 6, "bonus": 10}, abs=1e-4)
    assert (sample["reward"], sample["correct"]) == (pytest.approx(11, abs=1e-4), None)

    report = posttrain.report(job["out"], out=tmp_path / "page.html")
    assert report.conclusion == "Held-out reward rose from 4.833 to 12.833 in 2 steps."
    assert report.evidence == f"The change is {change}, on 6 problems."
    page = (tmp_path / "page.html").read_text()
    assert "Held-out reward: bonus" in page and "Training reward: grows" in page and "ccuracy" not in page

    card = Path(posttrain.export(job["out"], format="hf", out=tmp_path / "exported").card).read_text()
    assert "Held-out reward at step 0: 4.833" in card and "Held-out reward at step 2: 12.833" in card


def test_steps_without_reward_stop_the_run_and_a_mended_file_resumes_it(job, own, tmp_path, caplog):
    job |= {"reward": own("dies"), "steps": 6}
    with pytest.raises(UserError, match=r"(?s)in steps 2 to 4: own.py, line 13: Conn.*Saved step 4"):
        posttrain.rl(**job)
    (tmp_path / "own.py").write_text(SOURCE.replace(">= 1", ">= 100"))
    with pytest.raises(UserError, match="--lr was"):
        posttrain.rl(**job | {"lr": 0.5})
    assert posttrain.rl(**job).steps == 6 and "The reward has changed since it failed" in caplog.text
    rewarded = [line["step"] for line in lines_of(job["out"] / "metrics.jsonl") if line["reward"] is not None]
    assert rewarded == [1, 5, 6]

    (tmp_path / "own.py").write_text(SOURCE)
    with pytest.raises(UserError, match="fingerprint of --reward"):
        posttrain.rl(**job | {"steps": 7})


@pytest.mark.parametrize("steps_done", [0, 1])
def test_an_interrupt_does_not_wait_for_a_stalled_reward(job, own, tmp_path, monkeypatch, steps_done):
    job |= {"reward": own("stalls")}
    posttrain.rl(**job | {"out": tmp_path / "unbroken"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match=f"Saved step {steps_done}"):
        patch.setattr(worker, "SLOW_SECONDS", 0.1)
        patch.setenv("STALL_AFTER", str(steps_done))
        posttrain.rl(**job)
    posttrain.rl(**job)
    assert outcome(job["out"]) == outcome(tmp_path / "unbroken")


def test_a_checkpoint_without_each_problems_reward_is_resumed_and_summarised(job, own, monkeypatch):
    """Version 0.1.0 stored only the mean, and counted a reward of 1 or more as correct."""
    old = {"accuracy": 1.0, "interval": [0.7, 1], "rows": 6, "samples": 1, "reward": 4.0, "correct": [1] * 6}
    old |= {"pass_at_k": {"1": 1.0}, "pass_at_k_intervals": {"1": [0.7, 1]}, "cut_off": 0, "no_answer": 0}
    job |= {"reward": own("grows"), "eval_data": job["data"]}
    with monkeypatch.context() as patch:
        state = RLTrainer.state
        patch.setattr(RLTrainer, "state", lambda self: state(self) | {"evaluations": {0: old, 1: old}})
        posttrain.rl(**job | {"steps": 1})
    for steps, after in ((1, "4.000"), (2, "12.000")):
        summary = str(posttrain.rl(**job | {"steps": steps}))
        assert summary.startswith(f"Held-out reward: 4.000 before, {after} after")
        assert "with no interval" in summary and "ccuracy" not in summary
