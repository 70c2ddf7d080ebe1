import json

import pytest

from posttrain.runs.output import Manifest
from posttrain.selection.store import ScoreFolder


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def write_run(tmp_path):
    """A run folder with these lines of metrics. It planned as many steps as they reach, unless told."""

    def write(name, lines, samples=(), command="rl", held_out="digest", **settings):
        (folder := tmp_path / name).mkdir(parents=True)
        settings = {"model": "m", "seed": 0, "steps": lines[-1]["step"] if lines else 9} | settings
        Manifest(settings, {"--eval-data": held_out}, command=command).write(folder)
        write_lines(folder / "metrics.jsonl", lines)
        write_lines(
            folder / "samples.jsonl", [{"step": 1, "prompt": "p", "response": ""} | each for each in samples]
        )
        return folder

    return write


@pytest.fixture
def write_scores(tmp_path):
    """A finished folder of `score`, with two layers, in which each row has one of these effective ranks."""

    def write(name, ranks):
        rows = [
            {
                "row": at,
                "prompt_tokens": 5,
                "response_tokens": 10 + at,
                "nuclear_norm": 1.0,
                "effective_rank": rank,
            }
            for at, rank in enumerate(ranks)
        ]
        settings = {"model": "m", "metrics": ["spectrum"], "template": "plain", "max_tokens": 64}
        layers = [
            {"layer": layer, "projection": kind, "nuclear_norm": 1.0 + layer, "effective_rank": 3.0 - layer}
            for layer in range(2)
            for kind in "qkvo"
        ]
        with ScoreFolder.open(tmp_path / name, settings, {}, command="score") as folder:
            folder.append("spectrum", [row | {"layers": layers} for row in rows])
            folder.write_layers()
            folder.write_rows("scores.jsonl", rows)
        return folder.path

    return write
