"""`posttrain grade` counts how many of a file's responses are right."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

from posttrain import rewards
from posttrain.config.base import command
from posttrain.config.common import EncodingSettings
from posttrain.config.task import Match
from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.core.statistics import Interval, wilson_interval, with_interval
from posttrain.data import load_responses
from posttrain.rewards import Grade


class GradeSettings(EncodingSettings):
    file: str
    """A table whose rows hold `response` and `answer`: JSONL, JSON, CSV or Parquet."""
    column: tuple[str, ...] = ()
    """Where a role is under another name, as in `response=output` or `answer=gold`."""
    match: Match = "auto"
    """How answers are graded, as in `eval`."""
    thinking: bool = False
    """The prompts opened a <think> block, so a response that never closes it has no answer."""


@dataclass(frozen=True)
class GradeResult:
    rows: int
    correct: int
    accuracy: float
    """Over the rows that have a gold answer."""
    interval: Interval
    no_answer: int
    no_gold: int
    timed_out: int
    results: tuple[Grade, ...]
    """One for each row, in the file's order."""

    def __str__(self) -> str:
        graded = self.rows - self.no_gold
        headline = f"{self.correct:,} of {graded:,} correct: {with_interval(self.accuracy, self.interval)}"
        notes = {
            "Gave no answer, so wrong": self.no_answer,
            "Passed the time limit, so wrong": self.timed_out,
            "Had no gold answer, so left out": self.no_gold,
        }
        return "\n".join([headline, *(f"{note}: {count:,}" for note, count in notes.items() if count)])


@command(GradeSettings)
def grade_file(settings: GradeSettings) -> GradeResult:
    """Grade every row of a file."""
    rows = load_responses(settings.file, settings.column, settings.encoding)
    graded: dict[int, Grade] = {}
    with progress.task("Grading", total=len(rows)) as task:
        for index, row in enumerate(rows):
            is_visual = settings.match == "auto" and row.has_image and not row.choices
            match = "exact" if is_visual else settings.match
            if row.answer is not None and rewards.gold_answer(row.answer, match):
                graded[index] = rewards.grade(
                    row.response, row.answer, match=match, choices=row.choices, thinking=settings.thinking
                )
            task.advance()
    if not graded:
        wanted = "an option's letter as its gold answer" if settings.match == "choice" else "a gold answer"
        raise UserError(f"No row of {settings.file} has {wanted}. Name them with --column answer=NAME.")

    correct = sum(result.correct for result in graded.values())
    return GradeResult(
        rows=len(rows),
        correct=correct,
        accuracy=correct / len(graded),
        interval=wilson_interval(correct, len(graded)),
        no_answer=sum(result.extracted is None for result in graded.values()),
        no_gold=len(rows) - len(graded),
        timed_out=sum(result.timed_out for result in graded.values()),
        results=tuple(graded.get(index, Grade(correct=False, extracted=None)) for index in range(len(rows))),
    )


@overload
def grade(
    response: str,
    answer: str | int | float,
    *,
    match: Match = ...,
    choices: Sequence[str] = ...,
    thinking: bool = ...,
) -> Grade: ...
@overload
def grade(
    file: str | Path = ...,
    *,
    column: str | Sequence[str] = ...,
    match: Match = ...,
    thinking: bool = ...,
    encoding: str | None = ...,
    config: str | Path | None = ...,
) -> GradeResult: ...
def grade(*arguments: Any, **keywords: Any) -> Grade | GradeResult:
    """`grade(response, answer)` grades one response. `grade(file, column=...)` is the command."""
    if len(arguments) > 1 or keywords.keys() & {"response", "answer"}:
        return rewards.grade(*arguments, **keywords)
    return grade_file(file=arguments[0], **keywords) if arguments else grade_file(**keywords)
