import json
from pathlib import Path

import pytest

import posttrain

REWARDS = """
def digits(completions, **kwargs):
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    return [sum(character.isalnum() for character in text) / 8 for text in texts]

def constant(completions, **kwargs):
    return [0.9] * len(completions)

def even_rows(completions, answer, **kwargs):
    return [0.0 if int(gold) % 2 else at / 10 for at, gold in enumerate(answer)]

def flaky(completions, **kwargs):
    return [[None, float("nan"), 0.0, 1.0][at % 4] for at in range(len(completions))]

def broken(completions, **kwargs):
    raise KeyError("level")
"""


@pytest.fixture
def problems(tmp_path):
    path = tmp_path / "problems.jsonl"
    path.write_text(
        "".join(json.dumps({"question": f"{n} + 1 =", "answer": n + 1}) + "\n" for n in range(10))
    )
    return path


@pytest.fixture
def reward(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    return lambda name: f"{tmp_path / 'rewards.py'}:{name}"


@pytest.fixture
def job(tiny_model, problems, reward, tmp_path):
    """The settings of a tiny run that has something to learn."""
    sizes = {"steps": 2, "prompts_per_step": 3, "group_size": 4, "max_new_tokens": 8, "lr": 1e-3}
    return {
        "model": tiny_model(),
        "data": problems,
        "out": tmp_path / "run",
        "reward": reward("digits"),
        **sizes,
    }


@pytest.fixture
def train(job):
    """Runs that job with some changes, and returns its lines of metrics."""

    def run(**changes):
        metrics = Path(posttrain.rl(**job | changes).out, "metrics.jsonl")
        return [json.loads(line) for line in metrics.read_text().splitlines()]

    return run
