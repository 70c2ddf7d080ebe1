"""A training run as it stands. Its lock is never taken, so the run may be going on."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self

from posttrain.core import strict_json
from posttrain.reporting.logs import MetricsLine, SampleLine, lines_of
from posttrain.runs.manifest import Manifest, is_finished


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    manifest: Manifest
    lines: list[MetricsLine]

    @classmethod
    def read(cls, name: str, folder: Path, manifest: Manifest) -> Self:
        lines = list(lines_of(folder / "metrics.jsonl", MetricsLine))
        if manifest.settings.get("reward") and _lacks_answers(folder, lines):
            lines = [line.model_copy(update={"accuracy": None, "eval_accuracy": None}) for line in lines]
        return cls(name, folder, manifest, lines)

    @property
    def has_own_reward(self) -> bool:
        return bool(self.manifest.settings.get("reward"))

    @property
    def functions(self) -> list[str]:
        """The names of its reward functions."""
        return list(dict.fromkeys(key.partition("/")[2] for line in self.lines for key in line.by_function))

    @property
    def is_rl(self) -> bool:
        return self.manifest.command == "rl"

    @property
    def seed(self) -> int:
        return self.manifest.settings.get("seed", 0)

    @property
    def step(self) -> int:
        return self.lines[-1].step if self.lines else 0

    @property
    def finished(self) -> bool:
        return is_finished(self.manifest.settings, self.step, self.series("epoch").get(self.step, 0))

    @property
    def position(self) -> str:
        steps = self.manifest.settings.get("steps")
        return f"step {self.step:,}" + (f" of {steps:,}" if steps else "")

    def series(self, field: str) -> dict[int, float]:
        """By step, where it has a value."""
        return {line.step: value for line in self.lines if (value := line.figure(field)) is not None}

    def total(self, field: str) -> float:
        return math.fsum(self.series(field).values())


def _lacks_answers(folder: Path, lines: Sequence[MetricsLine]) -> bool:
    """Whether version 0.1.0 began the run with no gold answers. It then logged rewards of 1 as accuracy."""
    if not lines or lines[0].by_function:
        return False
    first = list(islice(lines_of(folder / "samples.jsonl", SampleLine), 1000))
    return bool(first) and all(line.correct is None for line in first)


def arms_of(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """The runs by name, with those that differ only in their seed together."""
    alike: dict[str, list[Run]] = {}
    for run in runs:
        alike.setdefault(_apart_from_seed(run), []).append(run)
    arms: dict[str, list[Run]] = {}
    for members in alike.values():
        if len({run.seed for run in members}) == len(members) > 1:
            stem, *others = {_without_seed(run) for run in members}
            name = f"{stem} ({len(members)} seeds)"
            if others or not stem or name in arms:
                name = f"{members[0].name} and its other seeds"
            arms[name] = members
        else:
            arms |= {run.name: [run] for run in members}
    return arms


def _without_seed(run: Run) -> str:
    return re.sub(rf"[\W_]*(seed[\W_]?{run.seed}(?!\d)|(?<!\d){run.seed}$)", "", run.name).lstrip(",_-")


def _apart_from_seed(run: Run) -> str:
    holder = run.folder.resolve().parent.parent
    if (manifest := Manifest.read(holder)) and manifest.command == "trial":  # each seed selects its own rows
        return str(holder / run.folder.resolve().name.rpartition("-")[0])
    settings = {
        name: value
        for name, value in run.manifest.settings.items()
        if name not in ("seed", "out", "memory_gb")
    }
    return strict_json.dumps([run.manifest.command, settings, run.manifest.fingerprints])
