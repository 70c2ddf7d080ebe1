"""Answers "should I train longer?" for one run, in its own steps, hours and accuracy, reward or loss."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from posttrain.core.errors import UserError
from posttrain.core.statistics import Interval
from posttrain.core.text import counted, some_of
from posttrain.scaling.columns import CELL, NAMES, RoleReader, plain
from posttrain.scaling.forecasting import Forecast, Inputs
from posttrain.scaling.laws import CURVE_LAWS
from posttrain.scaling.points import Array, Points
from posttrain.scaling.sources import SourceTable, read_source
from posttrain.scaling.trend import FEWEST_POINTS, Trend, Verdict

logger = logging.getLogger(__name__)

_HELD_OUT = re.compile(r"(?<![a-z])(eval|val|validation|test)(?![a-z])")
_RATE = re.compile(r"(^|_)(lr|learning_rate)$")
_ADVISED_POINTS = 12


@dataclass(frozen=True, kw_only=True)
class Outlook(Forecast):
    """`outcome` is the figure's name in words. `parameter_interval` leaves out one measurement's noise."""

    column: str
    step: int
    """The last that was measured."""
    now: float
    """The figure at that step, with its noise smoothed away."""
    verdict: Verdict
    flat_since: int | None
    more_seconds: float | None
    """How long the further steps would take, without evaluations."""
    weights: dict[str, float]
    """Each law's share in the forecast."""
    advice: tuple[str, ...]
    is_share: bool
    """Whether the figure is a fraction that is best shown as a percentage."""

    @property
    def headline(self) -> str:
        up, down = ("falling", "rising") if self.outcome.endswith("loss") else ("rising", "falling")
        state = {
            "improving": f"is still {up}",
            "worsening": f"is {down}, so training is now doing harm",
            "flat": f"has been flat since step {self.flat_since or 0:,}",
            "unclear": f"is too noisy to tell whether it is still {up}",
        }[self.verdict]
        return f"{self.outcome.capitalize()} {state}."

    @property
    def prediction(self) -> str:
        now, value, low, high = (
            format(each, ".1%" if self.is_share else ".4g") for each in (self.now, self.value, *self.interval)
        )
        time = f", after {timedelta(seconds=round(self.more_seconds))} more," if self.more_seconds else ""
        return (
            f"It is about {now} at step {self.step:,}. The forecast for step {self.at['step']:,.0f}{time} is "
            f"{value} (90% interval {low} to {high})."
        )

    def __str__(self) -> str:
        return "\n".join([self.headline, self.prediction, *self.advice])


@dataclass(frozen=True)
class Curve:
    """One figure of one run, by step."""

    table: SourceTable
    column: str
    better: int
    steps: Array
    values: Array
    limits: Interval

    @classmethod
    def read(cls, table: SourceTable, column: str, role: str, chosen: Mapping[str, str]) -> Self:
        reader = RoleReader(table, replace(CURVE_LAWS[0], outcome=role), {**chosen, role: column}, {})
        steps, (values, limits) = reader.input("step"), reader.outcome()
        known = np.flatnonzero(np.isfinite(values) & (steps >= 0))
        known = known[np.argsort(steps[known])]
        if len(np.unique(steps[known])) < len(known):
            raise UserError(f"{table.name} has a step more than once. For several runs, use `posttrain fit`.")
        if role == "loss" and np.any(values < 0):
            limits = -math.inf, math.inf
        return cls(table, column, 1 if role == "score" else -1, steps[known], values[known], limits)

    @property
    def is_held_out(self) -> bool:
        return bool(_HELD_OUT.search(plain(self.column)))

    @property
    def name(self) -> str:
        kind = next((each for each in ("accuracy", "reward") if each in plain(self.column)), "score")
        kind = kind if self.better > 0 else "loss"
        return f"held-out {kind}" if self.is_held_out else f"training {kind}" if self.table.is_log else kind

    @property
    def ideal(self) -> float:
        """The best that the figure could be. One with no limit is given one well clear of what was seen."""
        limit, seen = (
            (self.limits[1], self.values.max()) if self.better > 0 else (self.limits[0], self.values.min())
        )
        return limit if math.isfinite(limit) else float(seen + 3 * self.better * np.ptp(self.values))

    @cached_property
    def trend(self) -> Trend:
        """The laws have no value at step 0, so its steps count from 1."""
        columns = {"step": self.steps + 1, "loss": self.better * (self.ideal - self.values)}
        worst = self.better * (self.ideal - self.limits[self.better < 0])
        return Trend.of(Points(columns, np.zeros(len(self.steps)), (0, worst)))

    @property
    def seconds_a_step(self) -> float | None:
        """Over the later half, as responses change in length while a model learns."""
        reader = RoleReader(self.table, CURVE_LAWS[0], {}, {})
        steps, elapsed = reader.find("step"), reader.find("seconds")
        if steps is None or elapsed is None or len(known := np.flatnonzero(np.isfinite(steps + elapsed))) < 3:
            return None
        ends = known[[len(known) // 2, -1]]
        return float(np.ptp(elapsed[ends]) / np.ptp(steps[ends])) or None

    def outlook(self, at: Inputs) -> Outlook:
        """`at` holds a `step`, or further `hours`. If it is empty, the run is taken to be twice as long."""
        last, pace, ideal, trend = self.steps[-1], self.seconds_a_step, self.ideal, self.trend
        step = at.get("step", 2 * last)
        if "hours" in at:
            if not pace:
                raise UserError(f"{self.table.name} does not say how long its steps took. Give --at step=N.")
            step = last + round(3600 * at["hours"] / pace)
        (verdict, since), then = trend.verdict(), trend.at(step + 1)

        def figures(*losses: float) -> list[float]:
            return sorted(ideal - self.better * each for each in losses)

        (value,), (now,) = figures(then.value), figures(trend.at(last + 1).value)
        (low, high), (least, most) = figures(*then.interval), figures(*then.level_interval)
        is_share = self.name.endswith("accuracy") and self.limits == (0, 1)
        return Outlook(
            outcome=self.name,
            value=value,
            interval=(low, high),
            parameter_interval=(least, most),
            at={"step": float(step)},
            extrapolation={"step": max(1.0, float(step / last))},
            accuracy=value if is_share else None,
            column=self.column,
            step=int(last),
            now=now,
            verdict=verdict,
            flat_since=None if since is None else int(since) - 1,
            more_seconds=float(pace * (step - last)) if pace and step > last else None,
            weights={law.name: float(share) for law, share in zip(CURVE_LAWS, trend.weights, strict=True)},
            advice=self._advice(verdict, step),
            is_share=is_share,
        )

    def _advice(self, verdict: Verdict, step: float) -> tuple[str, ...]:
        lines = []
        if step < self.steps[-1]:
            lines.append("The run is already past that step. --at step=N counts from the run's start.")
        if self.table.is_log and not self.is_held_out:
            lines.append(
                f"Only the {self.name} was logged often enough, and it can improve while held-out results do "
                f"not. To forecast those, {_how_to_measure(self.table, self.steps[-1])}."
            )
        elif verdict == "unclear":
            lines.append(f"To settle it, {_how_to_measure(self.table, self.steps[-1])}.")
        if self._rate_decays():
            lines.append(
                "The learning rate fell towards the end, which flattens any curve. A new and longer run may "
                "do better than this."
            )
        return tuple(lines)

    def _rate_decays(self) -> bool:
        reader = RoleReader(self.table, CURVE_LAWS[0], {}, {})
        for column in filter(lambda each: _RATE.search(plain(each)), self.table.columns):
            with suppress(UserError):  # A column of words, such as a schedule's name, is not the rate.
                rates, steps = reader.read(column, CELL), reader.find("step")
                in_order = rates if steps is None else rates[np.argsort(steps)]
                if len(known := in_order[np.isfinite(in_order)]):
                    return bool(known[-1] < known.max() / 2)
        return False


def _how_to_measure(table: SourceTable, last: float) -> str:
    settings, more = table.settings, max(int(last), 2 * _ADVISED_POINTS)
    end, every = int(last) + more, more // _ADVISED_POINTS
    if "model" not in settings:  # It is another trainer's log.
        return f"train on to step {end}, and evaluate every {every} steps"
    if any(map(settings.get, ("eval_data", "eval_split", "benchmark"))):
        return f"run its command again with --steps {end} --eval-every {every}"
    return f"start a run with --eval-split 0.1 --steps {more} --eval-every {every}"


def curves_of(table: SourceTable, chosen: Mapping[str, str]) -> list[Curve]:
    """The figures that say how good the model is, most telling first. The user's own reward leads."""
    named = [(chosen[role], role) for role in ("score", "loss") if role in chosen]
    usual = [
        (column, role)
        for role in ("score", "loss")
        for name in NAMES[role]
        for column in table.columns
        if fnmatchcase(plain(column), name)
    ]
    is_own = bool(table.settings.get("reward")) or any("rewards/" in each for each in table.columns)
    curves = [Curve.read(table, column, role, chosen) for column, role in named or usual]
    return sorted(curves, key=lambda each: (not each.is_held_out, not (is_own and "reward" in each.name)))


def _one_run(source: str, tables: Sequence[SourceTable], wanted: str | None) -> SourceTable:
    """`wanted` is a run's name, or a part of it that no other name has."""
    if not tables:
        raise UserError(f"No forecast: {source} holds no step yet.")
    runs = {each.name.removeprefix(source).lstrip(":/ ") or each.name: each for each in tables}
    names = [wanted] if wanted in runs else [name for name in runs if (wanted or "") in name]
    if len(names) != 1:
        raise UserError(
            f"No forecast: {source} holds {counted(len(runs), 'run')}: {some_of([*runs], ', ', 20)}. "
            "Name one with --group, or use `posttrain fit`."
        )
    return runs[names[0]]


def read_curve(
    source: str, chosen: Mapping[str, str], encoding: str | None = None, run: str | None = None
) -> Curve:
    """Returns the most telling curve that is long enough. Otherwise it declines, and says what would do."""
    tables = read_source(source, [name for names in NAMES.values() for name in names], encoding)
    if not (curves := [each for each in curves_of(_one_run(source, tables, run), chosen) if len(each.steps)]):
        raise UserError(f"No forecast: {source} has no accuracy, reward or loss. Use --column score=NAME.")
    curve = next((each for each in curves if len(each.steps) >= FEWEST_POINTS), curves[0])
    if len(curve.steps) < FEWEST_POINTS:
        raise UserError(
            f"No forecast: the {curve.name} was measured {counted(len(curve.steps), 'time')}, and a trend "
            f"takes {FEWEST_POINTS}. To get one, {_how_to_measure(curve.table, curve.steps[-1])}."
        )
    if (gaps := len(curve.table.rows) - len(curve.steps)) and not curve.table.is_log:
        logger.warning(
            "Left out %s of %s, for lack of a step or %s.", counted(gaps, "row"), source, curve.column
        )
    if not np.ptp(curve.values):
        raise UserError(
            f"No forecast: the {curve.name} has been {curve.values[0]:g} throughout. If the model has more "
            "to learn, try a higher --lr or easier problems."
        )
    return curve


def held_out_outlook(folder: Path) -> Outlook | None:
    """What ends a run's summary and report: its outlook, if it was evaluated often enough to have one."""
    try:
        curve = read_curve(str(folder), {})
    except UserError:
        return None
    return curve.outlook({}) if curve.is_held_out else None
