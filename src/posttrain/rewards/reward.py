"""What the trainer sees of a reward: a batch of attempts in, a score for each out.

From each `--reward` and its weight to one Reward, their sum.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any, Protocol

from posttrain.core.errors import UserError
from posttrain.core.files import expanded
from posttrain.rewards.hosting import Host
from posttrain.rewards.styles import VERL_DEFAULT_NAME, Attempt, Style, Verdict, finite, style_of
from posttrain.rewards.user_code import Address, Failure


@dataclass(frozen=True)
class Scores:
    values: list[float | None]  # one for each attempt: finite, or None
    failures: list[str] = field(default_factory=list)  # the reason for each None, in order
    metrics: dict[str, float] = field(default_factory=dict)  # means over the batch
    parts: dict[str, list[float | None]] = field(default_factory=dict, compare=False)
    """Each function's own scores, before their weights, by its name."""


class Reward(Protocol):
    digest: str
    """Of the functions' names and weights, and of the user's sources that they come from or import."""
    released_digest: str | None
    """The digest that version 0.1.0 stored; None for a reward that it could not have run."""

    def __call__(self, attempts: Sequence[Attempt], step: int, max_steps: int, **state: Any) -> Scores:
        """`state` holds further fields of TRL's `trainer_state`."""

    def close(self) -> None:
        """Let the user's code finish. A later call starts it again."""


def load_reward(
    spec: str | Sequence[str], weights: Sequence[float] | None = None, timeout: float = 600.0
) -> Reward:
    """The weighted sum of the functions that each "FILE.py:FUNCTION" or "MODULE:FUNCTION" names."""
    addresses = [_address(each) for each in ([spec] if isinstance(spec, str) else spec)]
    host = Host(timeout, "--reward-timeout")
    try:
        styles = [style_of(host.load(address)) for address in addresses]
    except BaseException:
        host.close()
        raise
    terms = zip(_names(addresses), weights or [1.0] * len(styles), styles, strict=True)
    return _Sum(host, [_Term(name, float(weight), style) for name, weight, style in terms])


@dataclass(frozen=True)
class _Term:
    name: str
    weight: float
    style: Style


class _Sum:
    def __init__(self, host: Host, terms: Sequence[_Term]) -> None:
        self._host, self._terms = host, terms
        functions = [term.style.function for term in terms]
        facts = [
            [function.address.name, term.weight, function.digest, function.imported]
            for term, function in zip(terms, functions, strict=True)
        ]
        self.digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
        self.released_digest = functions[0].digest if [term.weight for term in terms] == [1] else None

    def __call__(self, attempts: Sequence[Attempt], step: int, max_steps: int, **state: Any) -> Scores:
        if not attempts:
            return Scores([], parts={term.name: [] for term in self._terms})
        state |= {"global_step": step, "max_steps": max_steps}
        calls = [[(t.style.function, each) for each in t.style.calls(attempts, state)] for t in self._terms]
        replies = iter(self._host.call_each([call for own in calls for call in own]))
        verdicts, series = {}, defaultdict(list)
        for term, own in zip(self._terms, calls, strict=True):
            verdicts[term.name], logged = term.style.read(list(islice(replies, len(own))), len(attempts))
            for name, value in logged:
                if (number := finite(value)) is not None:
                    series[self._own(term, name, "/")].append(number)
        totals = [self._total(row) for row in zip(*verdicts.values(), strict=True)]
        return Scores(
            values=[finite(total) for total in totals],
            failures=[total.reason for total in totals if isinstance(total, Failure)],
            metrics={name: mean(numbers) for name, numbers in series.items()},
            parts={name: [finite(verdict) for verdict in own] for name, own in verdicts.items()},
        )

    def close(self) -> None:
        self._host.close()

    def _total(self, verdicts: Sequence[Verdict]) -> float | Failure:
        """A function that abstains is left out. One that fails is not, or the rest alone would be learned."""
        scores, reasons = [], []
        for term, verdict in zip(self._terms, verdicts, strict=True):
            if isinstance(verdict, float):
                scores.append(term.weight * verdict)
            elif isinstance(verdict, Failure):
                return Failure(self._own(term, verdict.reason, ": "))
            else:
                reasons.append(self._own(term, verdict.reason, ": "))
        if not scores:
            return Failure("; ".join(reasons))
        total = finite(sum(scores))
        return Failure("the weighted sum is not finite") if total is None else total

    def _own(self, term: _Term, text: str, separator: str) -> str:
        """The text, after the function's name if there are several."""
        return f"{term.name}{separator}{text}" if len(self._terms) > 1 else text


def _address(spec: str) -> Address:
    where, colon, name = spec.rpartition(":")
    if not colon or spec.endswith(".py"):
        where, name = spec, VERL_DEFAULT_NAME
    path = expanded(where).absolute()
    try:
        path.open("rb").close()
    except OSError as error:
        if colon and not where.endswith(".py") and all(map(str.isidentifier, where.split("."))):
            return Address(where, name, Path.cwd())
        raise UserError(
            f"Cannot read the reward file {path}: {error.strerror}. Give --reward FILE.py:FUNCTION."
        ) from error
    return Address(path, name, Path.cwd())


def _names(addresses: Sequence[Address]) -> list[str]:
    """What each is logged as: the function's name, with a number after a repeated one."""
    names, seen = [], Counter[str]()
    for address in addresses:
        seen[address.name] += 1
        names.append(address.name if seen[address.name] == 1 else f"{address.name}-{seen[address.name]}")
    return names
