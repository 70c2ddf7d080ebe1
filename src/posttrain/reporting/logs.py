"""The lines of a run's logs, as far as a report reads them. Any field may be absent, as in an older run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from posttrain.core.errors import UserError
from posttrain.core.statistics import Interval
from posttrain.reinforce.benchmarks import Benchmark
from posttrain.reinforce.evaluation import RewardChange
from posttrain.runs.logs import StepLog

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


class ErrorSpan(BaseModel):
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
    error_spans: tuple[ErrorSpan, ...] = ()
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
