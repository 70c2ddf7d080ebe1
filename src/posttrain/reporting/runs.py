"""Reads a run's metrics and samples for a report. It takes no lock, so the run may still be going."""

import heapq
import json
import math
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from posttrain.core import strict_json
from posttrain.core.errors import UserError
from posttrain.core.statistics import Interval
from posttrain.core.text import counted
from posttrain.evaluation.scores import Benchmark, RewardChange
from posttrain.runs.output import Manifest, StepLog

Number = Annotated[float, Field(gt=-1e100, lt=1e100)] | None


class LogLine(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    step: int = Field(ge=0, lt=1 << 53)


class MetricsLine(LogLine):
    """The fields of metrics.jsonl that a report reads. Any of them may be absent, as in an older run."""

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
    turns: Number = None
    tool_calls: Number = None
    tool_failures: Number = None
    skipped_updates: Number = None
    mismatch_max: Number = None
    mismatch_kl: Number = None
    mismatch_tokens: Number = None
    seconds: Number = None
    rollout_seconds: Number = None
    update_seconds: Number = None
    preferred: Number = None
    margin: Number = None
    teacher_kl: Number = None
    eval_preferred: Number = None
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
        """The loss of `sft`. That of `rl` is near 0 by construction, so it is not shown."""
        return self.loss if self.samples is None else None

    @property
    def response_length(self) -> float | None:
        return self.completion_tokens / self.samples if self.completion_tokens and self.samples else None

    @property
    def tool_failure_rate(self) -> float | None:
        return (self.tool_failures or 0) / self.tool_calls if self.tool_calls else None


class LoggedMessage(BaseModel):
    role: str
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] = []

    def shown(self) -> tuple[str, str]:
        """Returns who speaks, and what they say, with each call written as one."""
        calls = [each.get("function", each) for each in self.tool_calls]
        written = [f"→ {c.get('name')}({json.dumps(c.get('arguments'), ensure_ascii=False)})" for c in calls]
        speaker = f"{self.role}: {self.name}" if self.name else self.role
        return speaker, "\n".join(filter(None, [self.reasoning_content, self.content, *written]))


class MarkedSpan(BaseModel):
    kind: str
    start: int
    end: int


class SampleLine(LogLine):
    prompt: str
    response: str
    messages: list[LoggedMessage] = []
    tool_failures: dict[str, int] | None = None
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


L = TypeVar("L", bound=LogLine)


def lines_of(path: Path, kind: type[L]) -> Iterator[L]:
    """Streams a log, leaving out a last line that is still being written."""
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
        return bool(self.manifest.settings.get("reward") or self.functions)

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
        return self.manifest.is_finished(self.step, self.series("epoch").get(self.step, 0))

    @property
    def position(self) -> str:
        steps = self.manifest.settings.get("steps")
        return f"step {self.step:,}" + (f" of {steps:,}" if steps else "")

    def series(self, field: str) -> dict[int, float]:
        """Returns the field's value by step, for the steps that have one."""
        return {line.step: value for line in self.lines if (value := line.figure(field)) is not None}

    def samples(self) -> Iterator[SampleLine]:
        """Streams the samples up to the step that the charts show, however far the run has gone since."""
        lines = lines_of(self.folder / "samples.jsonl", SampleLine)
        return takewhile(lambda line: line.step <= self.step, lines)

    def total(self, field: str) -> float:
        return math.fsum(self.series(field).values())


def _lacks_answers(folder: Path, lines: Sequence[MetricsLine]) -> bool:
    """Whether version 0.1.0 began the run with no gold answers. It then logged rewards of 1 as accuracy."""
    if not lines or lines[0].by_function:
        return False
    first = list(islice(lines_of(folder / "samples.jsonl", SampleLine), 1000))
    return bool(first) and all(line.correct is None for line in first)


def arms_of(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Groups the runs into named arms. An arm is the runs that differ only in their seed."""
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
    ignored = ("seed", "out", "memory_gb")
    settings = {name: value for name, value in run.manifest.settings.items() if name not in ignored}
    return strict_json.dumps([run.manifest.command, settings, run.manifest.fingerprints])


@dataclass(frozen=True)
class Samples:
    """The samples that a page holds, chosen in one pass and in memory that does not grow with the log."""

    total: int
    shown: list[tuple[str, SampleLine]]
    """The chosen samples, each with the name of its run."""

    @classmethod
    def of(cls, runs: Sequence[Run], most: int) -> Self:
        total, shown = 0, list[tuple[str, SampleLine]]()
        # The smallest first, so that the others get the room which it does not need.
        waiting = sorted((run for run in runs if run.is_rl), key=lambda run: run.total("samples"))
        for done, run in enumerate(waiting):
            count, chosen = _choose(run.samples(), (most - len(shown)) // (len(waiting) - done))
            total += count
            shown += [(run.name, line) for line in chosen]
        return cls(total, shown)

    @property
    def coverage(self) -> str:
        if len(self.shown) == self.total:
            return f"The page holds every sample, {self.total:,} in all."
        return (
            f"The page holds {len(self.shown):,} of {counted(self.total, 'sample')}: a random draw, in which "
            "those with error tokens get up to half the room. --samples sets the limit."
        )

    def for_script(self) -> dict[str, Any]:
        """A group's samples share their prompt, so it is stored once."""
        prompts = {text: at for at, text in enumerate(dict.fromkeys(line.prompt for _, line in self.shown))}
        rows = [
            line.model_dump(exclude={"response", "messages", "error_characters"}, exclude_none=True)
            | {"run": run, "prompt": prompts[line.prompt], "pieces": _pieces(line), "turns": _turns(line)}
            for run, line in self.shown
        ]
        return {"prompts": list(prompts), "samples": rows}


def _choose(lines: Iterator[SampleLine], room: int) -> tuple[int, list[SampleLine]]:
    """Counts the lines, and draws `room` of them, in order. Up to half are drawn for their errors."""
    tickets, count = random.Random(0), 0
    anyone: list[tuple[float, int, SampleLine]] = []
    with_errors: list[tuple[float, int, SampleLine]] = []
    for count, line in enumerate(lines, 1):
        entry = (tickets.random(), count, line)
        _keep_highest(anyone, entry, room)
        if line.error_spans:
            _keep_highest(with_errors, entry, room // 2)
    by_claim = {number: line for _, number, line in [*with_errors, *sorted(anyone, reverse=True)]}
    return count, [by_claim[number] for number in sorted(list(by_claim)[:room])]


def _keep_highest(heap: list[Any], entry: Any, size: int) -> None:
    heapq.heappush(heap, entry)
    if len(heap) > size:
        heapq.heappop(heap)


def _turns(line: SampleLine) -> list[tuple[str, str]]:
    """Returns the messages that follow the prompt, which ends with the user's last words."""
    replies = takewhile(lambda each: each.role in ("assistant", "tool"), reversed(line.messages))
    return [each.shown() for each in replies][::-1]


def _pieces(line: SampleLine) -> list[tuple[str, str]]:
    """Splits a response into (text, kind of error or ""), as JavaScript counts characters differently."""
    pieces, done = [], 0
    for span, (start, end) in zip(line.error_spans, line.error_characters, strict=False):
        start, end = max(start, done), max(start, end, done)
        pieces += [(line.response[done:start], ""), (line.response[start:end], span.kind)]
        done = end
    return [(text, kind) for text, kind in [*pieces, (line.response[done:], "")] if text]
