"""Tiny jobs that have something to learn, and what their folders hold."""

import json
import resource
from contextlib import contextmanager
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests import tiny

REWARDS = """
def letters(completions, **kwargs):
    return [sum(map(str.isalnum, text)) / 8 + len(text) / 100 for text in completions]

def first_row_only(completions, answer, **kwargs):
    return [score if gold == "1" else 0.0 for score, gold in zip(letters(completions), map(str, answer))]

def odd_rows_fail(completions, answer, **kwargs):
    return [score if int(gold) % 2 else None for score, gold in zip(letters(completions), answer)]
"""


class Jobs:
    """Each method gives a command's settings."""

    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        (folder / "rewards.py").write_text(REWARDS)
        numbers = [0, 1, 0, *range(2, 9)]  # one twice in a step, whose copies must not give the same samples
        self.problems = self.write("problems", [{"question": f"{n} + 1 =", "answer": n + 1} for n in numbers])
        self.pairs = self.write(
            "pairs", [{"prompt": f"Count to {n}", "completion": "1 " * n + "."} for n in range(21)]
        )

    def rl(self, out, reward="letters", **changes):
        sizes = {"steps": 2, "prompts_per_step": 5, "group_size": 4, "max_new_tokens": 8, "lr": 1e-3}
        return self._posed(reward) | sizes | {"out": self.folder / out, "shuffle": False} | changes

    def sft(self, out, **changes):
        sizes = {"steps": 3, "batch_size": 5, "lr": 1e-3}
        return {"model": self.model, "data": self.pairs, "out": self.folder / out} | sizes | changes

    def score(self, out, **changes):
        return {
            "model": self.model,
            "data": self.pairs,
            "out": self.folder / out,
            "metrics": "spectrum,ifd",
        } | changes

    def eval(self, out, **changes):
        return (
            self._posed("letters")
            | {"responses": self.folder / out, "samples": 3, "max_new_tokens": 8}
            | changes
        )

    def _posed(self, reward):
        function = f"{self.folder / 'rewards.py'}:{reward}"
        return {"model": self.model, "data": self.problems, "reward": function, "match": "exact"}

    def write(self, name, rows):
        path = self.folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path


@pytest.fixture
def jobs(tmp_path, tiny_model):
    return Jobs(tmp_path, tiny_model())


def weights(run):
    return load_file(*Path(run, "model").glob("*.safetensors"))


def metrics(run):
    lines = tiny.lines_of(Path(run, "metrics.jsonl"))
    return [{name: value for name, value in line.items() if "seconds" not in name} for line in lines]


def outcome(run):
    """All that a training run leaves but its timings, to the bit."""
    files = [Path(run, "samples.jsonl"), *Path(run, "model").glob("*.safetensors")]
    return metrics(run), [path.read_bytes() for path in files]


@contextmanager
def full_disk(room):
    """Make the operating system refuse to grow any file past `room` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
