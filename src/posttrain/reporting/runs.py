"""The lines of a run's logs, as far as a report reads them. Any field may be absent, as in an older run.

A training run as it stands. Its lock is never taken, so the run may be going on.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from posttrain.core import strict_json
from posttrain.core.errors import UserError
from posttrain.core.statistics import Interval
from posttrain.evaluation.scores import Benchmark, RewardChange
from posttrain.runs.output import Manifest, StepLog, is_finished

Number = Annotated[float, Field(gt=-1e100, lt=1e100)] | None


class Line(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    step: int = Field(ge=0, lt=1 << 53)


class MetricsLine(Line):
    epoch: Number = None
    reward: Number = None
    accuracy: Number = None
    loss: Number = None
    grad_norm: Number = None
    entropy: Number = None
    samples: Number = None
    completion_tokens: Number = None
    tokens: Number = None
    equal_groups: Number = None
    cut_off: Number = None
    error_token_rate: Number = None
    skipped_updates: Number = None
    mismatch_max: Number = None
    mismatch_kl: Number = None
    mismatch_tokens: Number = None
    seconds: Number = None
    rollout_seconds: Number = None
    update_seconds: Number = None
    eval_loss: Number = None
    eval_accuracy: Number = None
    eval_interval: Interval | None = None
    eval_benchmarks: tuple[Benchmark, ...] = ()
    eval_grader: str | None = None
    eval_reward: Number = None
    eval_reward_interval: Interval | None = None
    eval_reward_change: RewardChange | None = None
    by_function: dict[str, Number] = {}
    """The fields of each reward function, `rewards/NAME` and `eval_rewards/NAME`."""

    @model_validator(mode="before")
    @classmethod
    def _gather_functions(cls, line: dict[str, Any]) -> dict[str, Any]:
        own = {key: value for key, value in line.items() if key.startswith(("rewards/", "eval_rewards/"))}
        return line | {"by_function": own}

    def figure(self, field: str) -> float | None:
        return self.by_function.get(field) if "/" in field else getattr(self, field)

    @property
    def imitation_loss(self) -> float | None:
        """The loss of `rl` is near 0 by construction, and says nothing."""
        return self.loss if self.samples is None else None

    @property
    def response_length(self) -> float | None:
        return self.completion_tokens / self.samples if self.completion_tokens and self.samples else None


class MarkedSpan(BaseModel):
    kind: str
    start: int
    end: int


class SampleLine(Line):
    prompt: str
    response: str
    reward: Number = None
    rewards: dict[str, Number] | None = None
    finish_reason: str | None = None
    answer: str | None = None
    extracted: str | None = None
    correct: bool | None = None
    error_spans: tuple[MarkedSpan, ...] = ()
    error_characters: tuple[tuple[int, int], ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _ungraded(cls, line: dict[str, Any]) -> dict[str, Any]:
        """Where there was no gold answer, version 0.1.0 wrote a reward of 1 or more as correct."""
        return line | {"correct": None} if line.get("answer", "") is None else line


L = TypeVar("L", bound=Line)


def lines_of(path: Path, kind: type[L]) -> Iterator[L]:
    """Streamed, short of a last line that is still being written."""
    for number, row in enumerate(StepLog(path), 1):
        try:
            yield kind.model_validate(row)
        except ValidationError as error:
            fault = error.errors()[0]
            raise UserError(
                f"{path}, row {number}: `{fault['loc'][0]}` is unusable ({fault['msg'].lower()}). "
                "Repair or delete that row."
            ) from None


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
