"""Turns the functions that `--reward` names into one `Reward`, which scores a batch of attempts.

Each function is called in TRL's or verl's style. A style's `calls` lists the arguments of the calls that a
batch needs, and its `read` turns their results into a verdict on each attempt and the figures to log.
"""

import hashlib
import json
import logging
import math
import reprlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from statistics import mean
from types import SimpleNamespace
from typing import Any, Protocol

from posttrain.core import objects
from posttrain.core.errors import UserError
from posttrain.rewards import user_code
from posttrain.rewards.tools import Toolbox
from posttrain.rewards.user_code import Address, CallResult, Environments, Failure, Recorder, UserFunction
from posttrain.rewards.worker import Worker

logger = logging.getLogger(__name__)


VERL_DEFAULT_NAME = "compute_score"
TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "environments")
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
    messages: Sequence[Mapping[str, Any]] | None = None
    """With tools, the model's turns and the tools' results."""
    environment: int | None = None
    """The slot of its environment in the worker."""
    fault: str | None = None
    """Why it cannot be scored, if it cannot."""


@dataclass(frozen=True)
class Scores:
    values: list[float | None]  # one for each attempt: finite, or None
    failures: list[str] = field(default_factory=list)  # the reason for each None, in order
    metrics: dict[str, float] = field(default_factory=dict)  # means over the batch
    parts: dict[str, list[float | None]] = field(default_factory=dict, compare=False)
    """Each function's own scores, before their weights, by its name."""


class Reward(Protocol):
    digest: str
    """A hash of the functions' names and weights, and of the user's files that they are in or import."""
    released_digest: str | None
    """The digest that version 0.1.0 stored; None for a reward that it could not have run."""

    def __call__(self, attempts: Sequence[Attempt], step: int, max_steps: int, **state: Any) -> Scores:
        """`state` holds further fields of TRL's `trainer_state`."""

    def close(self) -> None:
        """Let the user's code finish. A later call starts it again."""


def load_reward(
    spec: str | Sequence[str],
    weights: Sequence[float] | None = None,
    timeout: float = 600.0,
    toolbox: Toolbox | None = None,
    loaders: Mapping[str, Callable[[Address], UserFunction]] | None = None,
) -> Reward:
    """Returns the weighted sum of the functions that each "FILE.py:FUNCTION" or "MODULE:FUNCTION" names.

    With a `toolbox`, they run beside its environments, whose own reward is added with a weight of 1.
    A spec that is in `loaders` names no function, and its loader makes one.
    """
    specs, loaders = [spec] if isinstance(spec, str) else spec, loaders or {}
    addresses = [
        Address(each, Path(each).name, Path.cwd())
        if each in loaders
        else user_code.address_of(each, "--reward", VERL_DEFAULT_NAME)
        for each in specs
    ]
    names, weights = [each.name for each in addresses], [*(weights or [1.0] * len(specs))]
    if toolbox and toolbox.reward_name:
        addresses.append(Address("posttrain.rewards.tools", "environment_reward", Path.cwd()))
        names, weights = [*names, toolbox.reward_name], [*weights, 1.0]
    worker = toolbox.worker if toolbox else Worker(timeout, in_process=any(map(objects.is_object, specs)))
    try:
        styles = [
            _style_of(worker.load(each, loaders.get(str(each.module), user_code.load))) for each in addresses
        ]
    except BaseException:
        worker.close()
        raise
    terms = zip(_numbered(names), weights, styles, strict=True)
    return _WeightedSum(worker, [_Term(name, float(weight), style) for name, weight, style in terms])


@dataclass(frozen=True)
class Abstention:
    """None or NaN, by which a function says that it does not apply to a response."""

    reason: str


Verdict = float | Abstention | Failure
Logged = list[tuple[str, Any]]


@dataclass(frozen=True)
class _Term:
    name: str
    weight: float
    style: "TrlStyle | VerlStyle"


class _WeightedSum:
    def __init__(self, worker: Worker, terms: Sequence[_Term]) -> None:
        self._worker, self._terms = worker, terms
        functions = [term.style.function for term in terms]
        facts = [
            [function.address.name, term.weight, function.digest, function.imported]
            for term, function in zip(terms, functions, strict=True)
        ]
        self.digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
        self.released_digest = functions[0].digest if [term.weight for term in terms] == [1] else None

    def __call__(self, attempts: Sequence[Attempt], step: int, max_steps: int, **state: Any) -> Scores:
        every, attempts = attempts, [each for each in attempts if not each.fault]
        state |= {"global_step": step, "max_steps": max_steps}
        calls = [
            [(t.style.function, each) for each in t.style.calls(attempts, state)] if attempts else []
            for t in self._terms
        ]
        replies = iter(self._worker.call_each([call for own in calls for call in own]))
        verdicts, series = {}, defaultdict(list)
        for term, own in zip(self._terms, calls, strict=True):
            given, logged = (
                term.style.read(list(islice(replies, len(own))), len(attempts)) if own else ([], [])
            )
            rest = iter(given)
            verdicts[term.name] = [Failure(each.fault) if each.fault else next(rest) for each in every]
            for name, value in logged:
                if (number := _finite(value)) is not None:
                    series[self._named(term, name, "/")].append(number)
        totals = [self._total(row) for row in zip(*verdicts.values(), strict=True)]
        return Scores(
            values=[_finite(total) for total in totals],
            failures=[total.reason for total in totals if isinstance(total, Failure)],
            metrics={name: mean(numbers) for name, numbers in series.items()},
            parts={name: [_finite(verdict) for verdict in own] for name, own in verdicts.items()},
        )

    def close(self) -> None:
        self._worker.close()

    def _total(self, verdicts: Sequence[Verdict]) -> float | Failure:
        """Leaves out a function that abstains. A failure voids the sum, or only the rest would count."""
        scores, reasons = [], []
        for term, verdict in zip(self._terms, verdicts, strict=True):
            if isinstance(verdict, float):
                scores.append(term.weight * verdict)
            elif isinstance(verdict, Failure):
                return Failure(self._named(term, verdict.reason, ": "))
            else:
                reasons.append(self._named(term, verdict.reason, ": "))
        if not scores:
            return Failure("; ".join(reasons))
        total = _finite(sum(scores))
        return Failure("the weighted sum is not finite") if total is None else total

    def _named(self, term: _Term, text: str, separator: str) -> str:
        """Puts the function's name before the text, if there are several functions."""
        return f"{term.name}{separator}{text}" if len(self._terms) > 1 else text


def _numbered(names: Sequence[str]) -> list[str]:
    """Returns what each function is logged as: its name, with a number after a repeated one."""
    numbered, seen = [], Counter[str]()
    for name in names:
        seen[name] += 1
        numbered.append(name if seen[name] == 1 else f"{name}-{seen[name]}")
    return numbered


def _style_of(function: UserFunction) -> "TrlStyle | VerlStyle":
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
    """Calls `f(prompts=, completions=, completion_ids=, **columns)` once a batch."""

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
        if attempts[0].environment is not None:
            arguments["environments"] = Environments(tuple(each.environment for each in attempts))
        if missing := [name for name in self.function.required if name not in arguments]:
            address = self.function.address
            raise UserError(
                f"{address.module}: {address.name} takes {', '.join(missing)}, but the data's "
                f"columns are: {', '.join(columns) or 'none'}. Rename the parameter or add the column."
            )
        return [arguments]

    def read(self, replies: Sequence[CallResult], count: int) -> tuple[list[Verdict], Logged]:
        [reply] = replies
        extra_columns = {str(each["column"]) for each in reply.recorded.get("log_extra", [])}
        for column in extra_columns - self._unrecorded:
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
    """Calls `f(solution_str=, ...)` for each attempt or, if `batched`, once with the plural names."""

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

    def read(self, replies: Sequence[CallResult], count: int) -> tuple[list[Verdict], Logged]:
        results = _one_each(replies[0].value, count) if self._batched else [each.value for each in replies]
        verdicts, logged = [], []
        for result in results:
            if isinstance(result, Mapping):
                logged += [(name, value) for name, value in result.items() if name != "score"]
                result = result.get("score", Failure('the function returned a dict with no "score"'))
            verdicts.append(_verdict(result))
        return verdicts, logged


def _finite(value: Any) -> float | None:
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _completion(attempt: Attempt) -> str | Sequence[Mapping[str, Any]]:
    if attempt.messages is not None:
        return deepcopy(attempt.messages)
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
    if (number := _finite(result)) is not None:
        return number
    abstains = result is None or (isinstance(result, float) and math.isnan(result))
    return (Abstention if abstains else Failure)(f"the function returned {reprlib.repr(result)}")
