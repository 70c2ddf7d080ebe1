import csv
import functools
import json

import numpy as np
import pytest

import posttrain
from posttrain.scaling import fitting


@pytest.fixture(scope="package", autouse=True)
def few_draws():
    """Enough for a 90% interval, and five times as fast. The slow tests ask for more by name."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "DRAWS", 40)
        yield


@pytest.fixture(scope="session")
def write_table():
    def write(path, rows):
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        return path

    return write


@pytest.fixture(scope="session")
def rl_loss():
    """k_max is 0.2 and n0 is 2B. At 2,560 samples, the loss is a power of the size."""
    return lambda params, samples: (
        0.7 * (params / 1e9) ** -0.1 * (samples / 2560) ** -(0.2 / (1 + 2e9 / params))
    )


@pytest.fixture(scope="session")
def rl_rows(rl_loss):
    def rows(sizes=(1e9, 2e9, 4e9, 8e9), steps=20, noise=0.002):
        random = np.random.default_rng(0)
        return [
            {"params": size, "step": step, "samples": 256 * step}
            | {"loss": rl_loss(size, 256 * step) + random.normal(0, noise)}
            for size in sizes
            for step in range(1, steps + 1)
        ]

    return rows


@pytest.fixture(scope="session")
def saved_fit(tmp_path_factory, write_table):
    """Fits rows, and gives the path of the saved fit."""

    def save(rows, law, **settings):
        folder = tmp_path_factory.mktemp("fit")
        posttrain.fit(
            source=write_table(folder / "runs.csv", rows), law=law, out=folder / "fit.json", **settings
        )
        return folder / "fit.json"

    return save


@pytest.fixture(scope="session")
def rl_fit(saved_fit, rl_rows):
    return functools.cache(lambda **changes: saved_fit(rl_rows(**changes), "rl-data"))


@pytest.fixture(scope="session")
def write_run(rl_loss):
    """A folder as `posttrain rl` leaves it: 8 prompts and 64 samples a step, of 100 tokens each."""

    def write(folder, params, problems=1000, labels=None):
        lines = [
            {
                "step": step,
                "params": params,
                "prompts_seen": 8 * step,
                "unique_prompts_seen": min(8 * step, problems),
                "samples_seen": 64 * step,
                "tokens_seen": 6400 * step,
                "flops": 6.0 * params * 6400 * step,
            }
            | ({"reward": 0.5, "loss": -0.01, "samples": 64, "seconds": params / 1e8} if step else {})
            | ({"eval_accuracy": 1 - rl_loss(params, 64 * (step or 1))} if step % 5 == 0 else {})
            for step in range(41)
        ]
        folder.mkdir(parents=True)
        (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        (folder / "config.toml").write_text('model = "m"\ndata = "builtin:arithmetic"\nlr = 1e-5\n')
        if labels:
            (folder / "labels.json").write_text(json.dumps(labels))
        return folder

    return write
