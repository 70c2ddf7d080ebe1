"""Calling a user's function the way TRL or verl would, and checking what comes back."""

import logging
import math
import reprlib
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Protocol

from posttrain.core.errors import UserError
from posttrain.rewards.user_code import Failure, Recorder, Reply, UserFunction

logger = logging.getLogger(__name__)

VERL_DEFAULT_NAME = "compute_score"
TRL_ARGUMENTS = ("prompts", "completions", "completion_ids")
VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
VERL_BATCH_ARGUMENTS = tuple(f"{name}s" for name in VERL_ARGUMENTS)
_GOLD_NAMES = ("answer", "solution", "ground_truth")


@dataclass(frozen=True)
class Attempt:
    """One sampled response, with the data row that it answers."""

    prompt: str | Sequence[Mapping[str, Any]]  # text, or chat messages
    response: str
    token_ids: Sequence[int]
    answer: str | None
    columns: Mapping[str, Any]


@dataclass(frozen=True)
class Abstention:
    """None or NaN, by which a function says that it does not apply to a response."""

    reason: str


Verdict = float | Abstention | Failure
Logged = list[tuple[str, Any]]


class Style(Protocol):
    function: UserFunction

    def calls(self, attempts: Sequence[Attempt], state: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The arguments of each call that the batch needs."""

    def read(self, replies: Sequence[Reply], count: int) -> tuple[list[Verdict], Logged]:
        """From the replies to those calls, a verdict on each attempt, and the figures that were logged."""


def style_of(function: UserFunction) -> Style:
    parameters, address = function.parameters, function.address
    if not function.has_positional_only:
        if "solution_str" in parameters or "solution_strs" in parameters:
            return VerlStyle(function, batched="solution_strs" in parameters)
        if any(name in parameters for name in TRL_ARGUMENTS):
            return TrlStyle(function)
        if function.takes_any_keyword:  # only the name is left to go by
            if address.name == VERL_DEFAULT_NAME:
                return VerlStyle(function, batched=False)
            if not function.required:
                return TrlStyle(function)
    raise UserError(
        f"{address.module}: cannot call {address.name}{function.signature} as a reward. Write it as "
        "f(completions, **kwargs), like TRL, or as f(data_source, solution_str, ground_truth, extra_info), "
        "like verl."
    )


class TrlStyle:
    """`f(prompts=, completions=, completion_ids=, **columns)`, once a batch."""

    def __init__(self, function: UserFunction) -> None:
        self.function = function
        self._unrecorded: set[str] = set()

    def calls(self, attempts: Sequence[Attempt], state: Mapping[str, Any]) -> list[dict[str, Any]]:
        columns = self._columns(attempts)
        arguments = columns | {
            "prompts": [deepcopy(attempt.prompt) for attempt in attempts],
            "completions": [_completion(attempt) for attempt in attempts],
            "completion_ids": [list(attempt.token_ids) for attempt in attempts],
            "trainer_state": SimpleNamespace(**state),
            "log_metric": Recorder(("name", "value")),
            "log_extra": Recorder(("column", "values")),
        }
        if missing := [name for name in self.function.required if name not in arguments]:
            address = self.function.address
            raise UserError(
                f"{address.module}: {address.name} takes {', '.join(missing)}, but the data's "
                f"columns are: {', '.join(columns) or 'none'}. Rename the parameter or add the column."
            )
        return [arguments]

    def read(self, replies: Sequence[Reply], count: int) -> tuple[list[Verdict], Logged]:
        [reply] = replies
        for column in {
            str(each["column"]) for each in reply.recorded.get("log_extra", [])
        } - self._unrecorded:
            self._unrecorded.add(column)
            logger.warning("The reward's log_extra column %r is not recorded; log_metric values are.", column)
        logged = [(str(each["name"]), each["value"]) for each in reply.recorded.get("log_metric", [])]
        return [_verdict(result) for result in _one_each(reply.value, count)], logged

    def _columns(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        names = dict.fromkeys(name for attempt in attempts for name in attempt.columns if name != "prompt")
        columns = {name: [deepcopy(attempt.columns.get(name)) for attempt in attempts] for name in names}
        if any(attempt.answer is not None for attempt in attempts):
            for name in _GOLD_NAMES:
                if name in self.function.required:
                    columns.setdefault(name, [attempt.answer for attempt in attempts])
        return columns


class VerlStyle:
    """`f(data_source=, solution_str=, ground_truth=, extra_info=)` for each attempt, or, if `batched`,
    once with the plural of each name."""

    def __init__(self, function: UserFunction, batched: bool) -> None:
        names, address = VERL_BATCH_ARGUMENTS if batched else VERL_ARGUMENTS, function.address
        if unknown := [name for name in function.required if name not in names]:
            raise UserError(
                f"{address.module}: {address.name} takes {', '.join(unknown)}, but a verl-style function "
                f"is given only {', '.join(names)}. Give the other parameters default values."
            )
        self.function = function
        self._batched = batched

    def calls(self, attempts: Sequence[Attempt], state: Mapping[str, Any]) -> list[dict[str, Any]]:
        calls = [_verl_arguments(attempt) for attempt in attempts]
        if self._batched:
            return [{f"{name}s": [call[name] for call in calls] for name in VERL_ARGUMENTS}]
        return calls

    def read(self, replies: Sequence[Reply], count: int) -> tuple[list[Verdict], Logged]:
        results = _one_each(replies[0].value, count) if self._batched else [each.value for each in replies]
        extras = [
            (name, value)
            for result in results
            if isinstance(result, Mapping)
            for name, value in result.items()
            if name != "score"
        ]
        return [_verdict(_verl_score(result)) for result in results], extras


def finite(value: Any) -> float | None:
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _completion(attempt: Attempt) -> str | list[dict[str, str]]:
    if isinstance(attempt.prompt, str):
        return attempt.response
    return [{"role": "assistant", "content": attempt.response}]


def _verl_arguments(attempt: Attempt) -> dict[str, Any]:
    rule = attempt.columns.get("reward_model")
    truth = rule.get("ground_truth", attempt.answer) if isinstance(rule, Mapping) else attempt.answer
    return {
        "data_source": attempt.columns.get("data_source") or "",
        "solution_str": attempt.response,
        "ground_truth": deepcopy(truth),
        "extra_info": deepcopy(attempt.columns.get("extra_info") or {}),
    }


def _verl_score(result: Any) -> Any:
    if isinstance(result, Mapping):
        return result.get("score", Failure('the function returned a dict with no "score"'))
    return result


def _one_each(returned: Any, count: int) -> list[Any]:
    """A batch function's results; the same Failure for every attempt if they cannot be matched up."""
    if isinstance(returned, Failure):
        return [returned] * count
    if not isinstance(returned, list):
        return [Failure(f"the function returned {reprlib.repr(returned)}, not a list of scores")] * count
    if len(returned) != count:
        return [Failure(f"the function returned {len(returned)} scores for {count} responses")] * count
    return returned


def _verdict(result: Any) -> Verdict:
    if isinstance(result, Failure):
        return result
    if (number := finite(result)) is not None:
        return number
    abstains = result is None or (isinstance(result, float) and math.isnan(result))
    return (Abstention if abstains else Failure)(f"the function returned {reprlib.repr(result)}")
