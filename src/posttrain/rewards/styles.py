"""Calling a user's function the way TRL or verl would, and checking what comes back."""

import logging
import math
import reprlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import deepcopy
from statistics import mean
from types import SimpleNamespace
from typing import Any

from posttrain.core.errors import UserError
from posttrain.rewards.reward import Attempt, Scores
from posttrain.rewards.user_code import Failure, UserFunction

logger = logging.getLogger(__name__)

TRL_ARGUMENTS = ("prompts", "completions", "completion_ids")
VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
VERL_BATCH_ARGUMENTS = tuple(f"{name}s" for name in VERL_ARGUMENTS)
_GOLD_NAMES = ("answer", "solution", "ground_truth")


class TrlReward:
    """`f(prompts=, completions=, completion_ids=, **columns)`, once a batch."""

    def __init__(self, function: UserFunction) -> None:
        self.digest = function.digest
        self._function = function
        self._unrecorded: set[str] = set()

    def __call__(self, attempts: Sequence[Attempt], step: int, max_steps: int) -> Scores:
        if not attempts:
            return Scores([])
        logged: list[tuple[str, Any]] = []
        columns = self._columns(attempts)
        arguments = columns | {
            "prompts": [deepcopy(attempt.prompt) for attempt in attempts],
            "completions": [_completion(attempt) for attempt in attempts],
            "completion_ids": [list(attempt.token_ids) for attempt in attempts],
            "trainer_state": SimpleNamespace(global_step=step, max_steps=max_steps),
            "log_metric": lambda name, value: logged.append((name, value)),
            "log_extra": self._log_extra,
        }
        if missing := [name for name in self._function.required if name not in arguments]:
            raise UserError(
                f"{self._function.path}: {self._function.name} takes {', '.join(missing)}, but the data's "
                f"columns are: {', '.join(columns) or 'none'}. Rename the parameter or add the column."
            )
        [returned] = self._function.call_each([arguments])
        return _scores(_one_each(returned, len(attempts)), logged)

    def _columns(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        names = dict.fromkeys(name for attempt in attempts for name in attempt.columns if name != "prompt")
        columns = {name: [deepcopy(attempt.columns.get(name)) for attempt in attempts] for name in names}
        if any(attempt.answer is not None for attempt in attempts):
            for name in _GOLD_NAMES:
                if name in self._function.required:
                    columns.setdefault(name, [attempt.answer for attempt in attempts])
        return columns

    def _log_extra(self, column: str, values: Any) -> None:
        if column not in self._unrecorded:
            self._unrecorded.add(column)
            logger.warning("The reward's log_extra column %r is not recorded; log_metric values are.", column)


class VerlReward:
    """`f(data_source=, solution_str=, ground_truth=, extra_info=)` for each attempt, or, if `batched`,
    once with the plural of each name."""

    def __init__(self, function: UserFunction, batched: bool) -> None:
        names = VERL_BATCH_ARGUMENTS if batched else VERL_ARGUMENTS
        if unknown := [name for name in function.required if name not in names]:
            raise UserError(
                f"{function.path}: {function.name} takes {', '.join(unknown)}, but a verl-style function "
                f"is given only {', '.join(names)}. Give the other parameters default values."
            )
        self.digest = function.digest
        self._function = function
        self._batched = batched

    def __call__(self, attempts: Sequence[Attempt], step: int, max_steps: int) -> Scores:
        calls = [_verl_arguments(attempt) for attempt in attempts]
        if self._batched and calls:
            batch = {f"{name}s": [call[name] for call in calls] for name in VERL_ARGUMENTS}
            results = _one_each(self._function.call_each([batch])[0], len(calls))
        else:
            results = self._function.call_each(calls)
        extras = [
            (name, value)
            for result in results
            if isinstance(result, Mapping)
            for name, value in result.items()
            if name != "score"
        ]
        return _scores([_verl_score(result) for result in results], extras)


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
    if hasattr(returned, "tolist"):  # an array or a tensor
        returned = returned.tolist()
    if isinstance(returned, Failure):
        return [returned] * count
    if not isinstance(returned, list | tuple):
        return [Failure(f"the function returned {reprlib.repr(returned)}, not a list of scores")] * count
    if len(returned) != count:
        return [Failure(f"the function returned {len(returned)} scores for {count} responses")] * count
    return list(returned)


def _scores(results: list[Any], logged: list[tuple[str, Any]]) -> Scores:
    values = [_finite(result) for result in results]
    failures = [
        result.reason if isinstance(result, Failure) else f"the function returned {reprlib.repr(result)}"
        for result, value in zip(results, values, strict=True)
        if value is None
    ]
    series = defaultdict(list)
    for name, entry in logged:
        if (number := _finite(entry)) is not None:
            series[str(name)].append(number)
    return Scores(values, failures, {name: mean(numbers) for name, numbers in series.items()})


def _finite(value: Any) -> float | None:
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None
