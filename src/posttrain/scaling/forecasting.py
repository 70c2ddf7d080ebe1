"""Forecasts from a fit, with intervals that widen away from the data, and declines where it cannot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import ndtri, stdtrit

from posttrain.core.errors import UserError, located
from posttrain.core.statistics import CONFIDENCE, Interval
from posttrain.scaling import quantities
from posttrain.scaling.columns import NAMES
from posttrain.scaling.fitting import SIZES_TO_EXTRAPOLATE, entangled, late_steps
from posttrain.scaling.laws import BASE_SCORE, Law
from posttrain.scaling.points import SAME_SIZE, Array, Points, distinct, is_among, members, nearest
from posttrain.scaling.quantities import short, shown, span
from posttrain.scaling.result import Backtest, Fit, Trial
from posttrain.scaling.solver import Curves, interval
from posttrain.tables import fold

FAR = 10
_PLAIN_TREND = 5
"""A change of this many times the noise needs no statistics."""
_OWN_POINTS = 5
"""With this many points, a model's own curve says how far its forecasts may be off."""
_TAIL = (1 + CONFIDENCE) / 2
_GROWS_WITH_SIZE = ("flops", "seconds")

Inputs = dict[str, float]


@dataclass(frozen=True)
class Forecast:
    outcome: str
    value: float
    interval: Interval
    """The interval for one measurement. It combines the parameters' uncertainty, noise and back-test error.
    """
    parameter_interval: Interval
    """The interval from the parameters' uncertainty alone."""
    at: Inputs
    extrapolation: dict[str, float]
    """Each input as a multiple of the nearest end of its measured range; 1 inside it."""
    accuracy: float | None = None
    """1 - `value`, where the loss is an error rate."""

    def __str__(self) -> str:
        at, (low, high) = in_words(self.at), self.interval
        lines = [f"{self.outcome} {shown(self.value)} (90% interval {span(low, high)}) at {at}.", self.reach]
        if self.accuracy is not None:
            lines.append(f"As accuracy: {self.accuracy:.1%} ({1 - high:.1%} to {1 - low:.1%}).")
        return "\n".join(lines)

    @property
    def reach(self) -> str:
        beyond = [
            f"{factor:.3g}× the {'most' if factor > 1 else 'least'} {role}"
            for role, factor in self.extrapolation.items()
            if factor != 1
        ]
        return f"That is {' and '.join(beyond)} measured." if beyond else "That is within the measured range."

    @property
    def is_far(self) -> bool:
        return any(not 1 / FAR <= factor <= FAR for factor in self.extrapolation.values())


@dataclass(frozen=True)
class Forecaster:
    curves: Curves
    backtest: Backtest
    noise: float
    """The scatter of the points about the fit."""

    @classmethod
    def of(cls, fit: Fit) -> Self:
        curves = fit.state.curves(fit.law)
        errors = curves.law.error(curves.best(curves.points.columns), curves.points[curves.law.outcome])
        freedom = max(len(errors) - len(curves.parameters), 1)
        return cls(curves, fit.backtest, float(np.sqrt(errors @ errors / freedom)))

    def with_pilot(self, pilot: Points) -> Self:
        law, sizes = self.curves.law, self.curves.points.sizes
        if not law.per_size or len(sizes) == 1 or is_among(sizes, pilot["params"]).any():
            raise UserError(
                "--pilot gives a new size its intercept in an RL law that was fitted on two or more other "
                "sizes. Here, add the pilot to the sources and fit again."
            )
        if pilot.counts(law.progress, "step") != self.curves.points.counts(law.progress, "step"):
            raise UserError(f"Of the pilot and the fit, one counts {law.progress}, and the other only steps.")
        return replace(self, curves=self.curves.with_pilot(pilot))

    def inputs(self, given: Inputs) -> Inputs:
        """Completes `given`: converts a step to progress, and fills in inputs that have only one value."""
        law, points, given = self.curves.law, self.curves.points, dict(given)
        alike = self.matching(given)
        for role in law.setup:
            if len(options := distinct(alike[role] if len(alike) else points[role])) == 1:
                given.setdefault(role, float(options[0]))
        if "step" in given:
            steps_each = rate(law, points, "step", given.get("params"))
            if steps_each is None or law.progress in given or law.direction < 0:
                raise UserError(f"Give --at {law.progress}=VALUE, without a step.")
            given[law.progress] = given.pop("step") / steps_each
        if missing := [role for role in law.inputs if role not in given]:
            raise UserError(f"A forecast also needs {' '.join(f'--at {role}=VALUE' for role in missing)}.")
        return {role: given[role] for role in (*law.inputs, "unique_tokens") if role in given}

    def matching(self, given: Inputs) -> Points:
        """The points whose setup agrees with all that is `given` of it."""
        points = self.curves.points
        for role in given.keys() & self.curves.law.setup:
            points = points.where(is_among(np.array([given[role]]), points[role]))
        return points

    @property
    def is_error_rate(self) -> bool:
        return self.curves.law.per_size and self.curves.points.limits == (0, 1)

    @property
    def models_lacking(self) -> int:
        """How many more models must be run. A law needs one, and two more for each input that varies."""
        law, points = self.curves.law, self.curves.points
        varied = sum(len(distinct(points[role])) > 1 for role in law.setup)
        return max(2 * varied - int(points.labels(law.setup).max()), 0)

    def forecast(self, at: Inputs) -> Forecast:
        """Answers whether or not the data can support it, so call `check` first."""
        law, limits = self.curves.law, self.curves.points.limits
        draws = self.curves({role: np.array([value]) for role, value in at.items()})[:, 0]
        value, ends = draws[0], interval(draws)
        of_parameters = np.abs(law.error(ends, value))
        if own := self._along_own_curve(at):
            # The back-test fitted the parameters again, so its drift holds their error already.
            noise, drift = ndtri(_TAIL) * np.array(own)
            radii = np.hypot(noise, np.maximum(drift, of_parameters))
        else:
            radii = np.hypot(of_parameters, ndtri(_TAIL) * self.spread(at))
        widened = law.shifted(value, radii * [-1, 1])
        value, low, high, inner_low, inner_high = np.clip([value, *widened, *ends], *limits).tolist()
        accuracy = 1 - value if self.is_error_rate else None
        return Forecast(
            law.outcome, value, (low, high), (inner_low, inner_high), at, self._extrapolation(at), accuracy
        )

    def spread(self, at: Inputs) -> float:
        """The standard deviation of the noise and of the law's own error, as the back-tests saw it."""
        law, points, tested = self.curves.law, self.curves.points, self.backtest
        if own := self._along_own_curve(at):
            return math.hypot(*own)
        distances = {role: abs(np.log(factor)) for role, factor in self._extrapolation(at).items()}
        if "params" in at and not is_among(points.sizes, at["params"]):
            closest = points.sizes[nearest(points.sizes, at["params"])]
            distances["params"] = abs(np.log(at["params"] / closest))
        along = distances.pop(law.progress)
        if tested.steps:  # a short run is on known ground for as far as other runs went
            stages = np.log(law.stage(points.columns) / law.stage(at))
            along = max(min(along, np.log(tested.steps.reach)), stages.min(), -stages.max())
        across = max(distances.values(), default=0)
        drifts = _drift(tested.steps or tested.size, along), _drift(tested.size or tested.steps, across)
        return math.hypot(self.noise, *drifts)

    def _along_own_curve(self, at: Inputs) -> tuple[float, float] | None:
        """For a model that was run, returns its own noise, and a drift in step with the forecast change."""
        law, own, trial = self.curves.law, self.matching(at), self.backtest.steps
        along = own[law.progress] ** law.direction
        if trial is None or len(np.unique(along)) < _OWN_POINTS:
            return None
        fitted, is_late = self.curves.best(own.columns), along >= np.median(along)
        misfit = law.error(fitted, own[law.outcome])[is_late]
        edge = np.clip(at[law.progress], own[law.progress].min(), own[law.progress].max())
        inputs = {role: np.full(2, value) for role, value in at.items()}
        change = law.error(*self.curves.best(inputs | {law.progress: np.array([edge, at[law.progress]])}))
        noise = np.sqrt(np.mean(np.diff(misfit) ** 2) / 2)
        # What is not noise is the law's own error, and a forecast is no better than the fit.
        present = np.sqrt(max(misfit @ misfit / (len(misfit) - 1) - noise**2, 0))
        return noise, max(present, _with_few_curves(trial) * abs(change) / self._tested_change)

    @cached_property
    def _tested_change(self) -> float:
        """How far a typical curve moves over the steps that the back-test hid."""
        law, points = self.curves.law, self.curves.points
        fitted, is_held, changes = self.curves.best(points.columns), late_steps(law, points), []
        order = np.argsort(points[law.progress] ** law.direction)
        for rows in (order[each] for each in members(points.labels(law.setup)[order])):
            if is_held[rows].any():
                changes.append(
                    law.error(fitted[rows[is_held[rows]]], fitted[rows[~is_held[rows]][-1]]).mean()
                )
        return max(float(np.sqrt(np.mean(np.square(changes)))), 1e-12)

    def check(self, at: Inputs) -> None:
        """Decline where the data cannot answer, and say which run would let them."""
        if objection := self._too_narrow(at) or self._too_weak(at):
            raise UserError(f"No forecast: {objection}")

    def _too_narrow(self, at: Inputs) -> str | None:
        law, points = self.curves.law, self.curves.points
        for role in law.setup:
            known = distinct(points[role])
            if len(known) < SIZES_TO_EXTRAPOLATE and not is_among(known, at[role]):
                held = f"the runs hold only {role} {' and '.join(map(shown, known))}."
                if law.per_size:
                    use = "give it as --pilot" if len(known) > 1 else "fit again with it"
                    return f"{held} Make a short pilot run at {short(at[role])}, and {use}."
                more = "two more values" if len(known) == 1 else "one more value"
                return f"{held} Run {more}, as near {shown(at[role])} as you can afford, and fit again."
        if self.models_lacking and not len(self.matching(at)):
            return (
                f"too few models were run to tell the effects of {', '.join(law.setup)} apart. "
                f"Run this one, or {self.models_lacking} more that differ in these."
            )
        for first, second in entangled(law, points):
            line = np.polyfit(np.log(points[first]), np.log(points[second]), 1)
            if abs(np.polyval(line, np.log(at[first])) - np.log(at[second])) > np.log(2):
                return (
                    f"{first} and {second} moved together in every run, and here they do not. "
                    f"Add a run that changes {second} and keeps {first}."
                )
        return None

    def _too_weak(self, at: Inputs) -> str | None:
        law, points = self.curves.law, self.curves.points
        if set(self._extrapolation(at).values()) == {1}:
            return None
        last = points[law.progress].max()
        longer = f"{law.progress} {shown(3 * last)}" if law.direction > 0 else "a lower loss"
        if not (self.backtest.steps or self.backtest.size):
            return f"{len(points)} points are too few to test it. Run on to {longer}, evaluating 8 times."
        ends = self.curves(points.where(self._widest_span()).columns)
        gains, plain_to_see = np.diff(ends)[:, 0], abs(law.error(*ends[0])) > _PLAIN_TREND * self.noise
        least = max(interval(gains * np.sign(gains[0]))[0], 0)
        if not plain_to_see and (least <= abs(gains[0]) / 4 or least < np.std(points[law.outcome]) / 100):
            return (
                f"the trend is lost in the noise. Over training, the {law.outcome} changes by {gains[0]:.2g} "
                f"(90% interval {span(*interval(gains))}). Run on to {longer}, add seeds, or evaluate "
                "on more problems."
            )
        return None

    def _widest_span(self) -> Array:
        """The first and last point of the curve that changes most; of all the points, if none has two."""
        law, points = self.curves.law, self.curves.points
        order, fitted = np.argsort(points[law.progress] ** law.direction), self.curves.best(points.columns)
        spans = [order[rows[[0, -1]]] for rows in members(points.labels(law.setup)[order]) if len(rows) > 1]
        return max(spans, key=lambda ends: np.ptp(fitted[ends]), default=order[[0, -1]])

    def _extrapolation(self, at: Inputs) -> dict[str, float]:
        law, points = self.curves.law, self.curves.points
        factors = {}
        for role in law.inputs:
            own = self.matching(at) if role == law.progress else points
            measured = (own if len(own) else points)[role]
            factor = float(at[role] / np.clip(at[role], measured.min(), measured.max()))
            factors[role] = 1.0 if 1 / SAME_SIZE <= factor <= SAME_SIZE else factor
        return factors


def _drift(trial: Trial | None, distance: float) -> float:
    """Returns the law's own error at a log distance beyond the data. It rises as a square root up to the
    back-test's reach, and in proportion after that."""
    if trial is None:
        return 0.0
    share = distance / np.log(max(trial.reach, SAME_SIZE))
    return float(_with_few_curves(trial) * max(share, np.sqrt(share)))


def _with_few_curves(trial: Trial) -> float:
    """Returns a back-test's drift, enlarged if it had few curves, which may have been lucky."""
    return float(trial.drift * stdtrit(trial.curves + 1, _TAIL) / ndtri(_TAIL))


def rate(law: Law, points: Points, role: str, params: float | None) -> float | None:
    """How much of `role` goes with one unit of the law's progress; None if no run says.

    A size that has not been run takes its nearest neighbour's, with costs in proportion to size.
    """
    points = points.having(role)
    if not len(points):
        return None
    scale = 1.0
    if params is not None and points.has("params"):
        points = points.where(points.size_index == nearest(points.sizes, params))
        power = (role in _GROWS_WITH_SIZE) - (law.progress in _GROWS_WITH_SIZE)
        scale = (params / points["params"][0]) ** power
    return float(points[role].sum() / points[law.progress].sum() * scale)


def parse_inputs(texts: Sequence[str], law: Law, roles: Sequence[str]) -> Inputs:
    """Reads `--at ROLE=VALUE`. A role may go by any of the names that a column for it may have."""
    roles = [*roles, "unique_tokens"] if law.counts_tokens else roles
    given: Inputs = {}
    for text in texts:
        name, _, value = text.partition("=")
        with located(f"--at {text!r}"):
            usual = (role for role in roles if fold(name) in NAMES.get(role, ()))
            if (role := fold(name) if fold(name) in roles else next(usual, "")) not in roles:
                fault = f"{name!r} is not a role" if value else "write ROLE=VALUE"
                raise UserError(f"{fault}. It takes {', '.join(roles) or 'no role here'}.")
            if role in given:
                raise UserError(f"{role} is given twice. Keep one.")
            is_score = role.startswith(BASE_SCORE)
            number = quantities.positive(value, count=not is_score and role not in ("loss", "hours"))
            given[role] = number / 100 if is_score and number > 1.5 else number
    return given


def in_words(at: Inputs) -> str:
    return ", ".join(f"{role} {shown(value)}" for role, value in at.items())
