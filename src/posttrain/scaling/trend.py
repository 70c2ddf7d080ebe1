"""Extends one training curve, with no law to choose.

A power law never levels off, and a saturating law does so too soon, so several are fitted. Each is weighed by
how well it would have forecast the curve's later points from its earlier ones.
"""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from scipy.special import stdtrit

from posttrain.core.statistics import CONFIDENCE, Interval
from posttrain.scaling.laws import CURVE_LAWS, Law
from posttrain.scaling.points import Array, Points
from posttrain.scaling.solver import Curves, Solver

FEWEST_POINTS = 5
_KNEES_TRIED = 50
_BACKTEST_SHARES = (0.5, 0.75)
"""The shares of the curve from which the laws are asked to forecast the rest."""
_OF_THE_GAIN = 0.5
"""A forecast is uncertain by this share of the change that it forecasts (docs/scaling-evidence.md)."""
_NEGLIGIBLE = 0.03
"""A change is nothing if it is under this share both of what the curve has moved and of what is left."""

Verdict = Literal["improving", "flat", "worsening", "unclear"]


@dataclass(frozen=True)
class Extension:
    value: float
    level_interval: Interval
    """For the curve itself."""
    interval: Interval
    """For one measurement of it, which has noise too."""


@dataclass(frozen=True)
class Member:
    """A law that was fitted to a whole curve, and then shifted to pass through the latest part of it."""

    curves: Curves
    shift: float

    @classmethod
    def of(cls, law: Law, points: Points) -> Self:
        solver = Solver(law, points)
        best = solver.best()
        shift = _latest(points["loss"] - best.fitted).mean()
        return cls(Curves.of(law, points, [solver.parameters(best)]), float(shift))

    def __call__(self, steps: Array) -> Array:
        return self.curves.best({"step": steps}) + self.shift + np.zeros(len(steps))


@dataclass(frozen=True)
class Trend:
    points: Points
    """In order of `step`, which is above 0. Their `loss` is how far they are from the best possible."""
    members: tuple[Member, ...]
    weights: Array

    @classmethod
    def of(cls, points: Points) -> Self:
        counts = {max(FEWEST_POINTS - 1, round(share * len(points))) for share in _BACKTEST_SHARES}
        errors = np.zeros(len(CURVE_LAWS))
        for is_seen in (np.arange(len(points)) < count for count in counts):
            seen, asked = points.where(is_seen), points.where(~is_seen)
            errors += [
                np.mean((Member.of(law, seen)(asked["step"]) - asked["loss"]) ** 2) for law in CURVE_LAWS
            ]
        weights = 1 / (errors + 1e-30)
        return cls(points, tuple(Member.of(law, points) for law in CURVE_LAWS), weights / weights.sum())

    @property
    def noise(self) -> float:
        """The scatter of the later half of the points about the law that follows them best."""
        later = self.points.where(_later_half(self.points))
        squares = ((self._forecasts(later["step"]) - later["loss"]) ** 2).sum(axis=1)
        return float(np.sqrt(squares.min() / (len(later) - 2)))

    def at(self, step: float) -> Extension:
        last = self.points["step"][-1]
        now, then = self._forecasts(np.array([last, step])).T
        value, latest = self.weights @ then, len(_latest(self.points["step"]))
        variance = self.weights @ (then - value) ** 2 + self.noise**2 / latest
        variance += (_OF_THE_GAIN * (value - self.weights @ now)) ** 2 if step > last else 0
        radii = _student(len(self.points) - 2) * np.sqrt([variance, variance + self.noise**2])
        level, measured = np.clip(value + np.outer(radii, [-1, 1]), *self.points.limits).tolist()
        return Extension(float(np.clip(value, *self.points.limits)), tuple(level), tuple(measured))

    def verdict(self) -> tuple[Verdict, float | None]:
        """Judges the later half of the curve. For a flat one, it also returns the step since which it is."""
        steps, is_late = self.points["step"], _later_half(self.points)
        least, most = _gain(steps[is_late], self.points["loss"][is_late])
        smooth = self.weights @ self._forecasts(steps)
        negligible = _NEGLIGIBLE * min(np.ptp(smooth), abs(smooth[-1]))
        if most < 0 and -(least + most) / 2 > negligible:
            return "worsening", None
        if least > 0 and smooth[-1] - self.at(2 * steps[-1]).value > negligible:
            return "improving", None
        if least <= 0 and most > abs(smooth[0] - smooth[is_late][0]):
            return "unclear", None  # The noise could hide as much again as the first half gained.
        arrived = (np.abs(smooth - smooth[-1]) <= max(self.noise, negligible)).argmax()
        # A gain can be small beside one point's noise, and still be plain from many points together.
        return "flat", max(float(steps[arrived]), _knee(steps, self.points["loss"], int(is_late.argmax())))

    def _forecasts(self, steps: Array) -> Array:
        return np.array([member(steps) for member in self.members])


def _latest(values: Array) -> Array:
    return values[-max(2, len(values) // 5) :]


def _later_half(points: Points) -> Array:
    return np.arange(len(points)) >= min(len(points) // 2, len(points) - 4)


def _student(freedom: int) -> float:
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2))


def _knee(steps: Array, losses: Array, latest: int) -> float:
    """Returns the step at which the best fit of a straight line followed by a constant bends."""
    knees = steps[np.linspace(1, max(1, latest), _KNEES_TRIED).astype(int)]
    shapes = np.minimum(steps, knees[:, None])
    shapes = shapes - shapes.mean(axis=1, keepdims=True)
    return float(knees[(np.abs(shapes @ losses) / np.linalg.norm(shapes, axis=1)).argmax()])


def _gain(steps: Array, losses: Array) -> Interval:
    """Returns an interval for how far a straight line through the points falls, from first to last."""
    along = (steps - steps.mean()) / np.ptp(steps)
    slope = along @ (losses - losses[0]) / (along @ along)
    residuals = losses - losses.mean() - slope * along
    radius = _student(len(steps) - 2) * np.sqrt(residuals @ residuals / (len(steps) - 2) / (along @ along))
    return -slope - radius, -slope + radius
