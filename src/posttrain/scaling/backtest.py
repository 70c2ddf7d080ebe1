"""Judges a fit by what it is for: refit without the late steps, or the largest size, and forecast them."""

from dataclasses import dataclass

import numpy as np

from posttrain.scaling.laws import Law
from posttrain.scaling.points import Array, Points, members
from posttrain.scaling.solver import Curves, Solver

SIZES_TO_EXTRAPOLATE = 3


@dataclass(frozen=True)
class Trial:
    points: int
    curves: int
    error: float
    """The mean absolute error."""
    relative_error: float
    naive_error: float
    """Of carrying forward the last value, or of taking the next smaller size's."""
    bias: float
    """The mean of forecast minus truth."""
    drift: float
    """The part of the error that is not noise: the root mean square of its mean in each third of a curve."""
    reach: float
    """How many times further than the remaining data the held-out points lay, on average."""


@dataclass(frozen=True)
class Backtest:
    """Each is None if too little would remain to fit."""

    steps: Trial | None
    size: Trial | None

    def defeats(self) -> list[str]:
        return [
            f"On {name}, a naive forecast beat the law: it was off by {trial.naive_error:.3g}, "
            f"and the law by {trial.error:.3g}."
            for name, trial in (("late steps", self.steps), ("the largest size", self.size))
            if trial and trial.error > trial.naive_error
        ]


def backtest(law: Law, points: Points) -> Backtest:
    return Backtest(
        steps=_trial(law, points, late_steps(law, points), along=law.progress),
        size=_trial(law, points, largest_size(law, points), along="params"),
    )


def late_steps(law: Law, points: Points) -> Array:
    """The second half of each curve's training, but from a quarter to a half of its points."""
    held = np.zeros(len(points), bool)
    for rows in members(points.labels(law.setup)):
        along = points[law.progress][rows] ** law.direction
        stages = np.unique(along)
        second_half = np.sum(stages > stages[-1] / 2) if law.direction > 0 else 0  # a loss has no halves
        count = np.clip(second_half, len(stages) // 4, len(stages) // 2)
        held[rows] = along > stages[-1 - count]
    return held


def largest_size(law: Law, points: Points) -> Array:
    count = len(points.sizes)
    return (points.size_index == count - 1) & (count >= SIZES_TO_EXTRAPOLATE)


def naive_forecast(law: Law, seen: Points, asked: Points) -> tuple[Array, Array]:
    """For each point asked, what the most alike curve did at that stage or last did, and the log distance."""
    curves = [seen.where(rows) for rows in members(seen.labels(law.setup))]
    setups = np.log([[curve[role][0] for role in law.setup] for curve in curves])
    values, distances = np.empty(len(asked)), np.empty(len(asked))
    for rows in members(asked.labels(law.setup)):
        gaps = np.abs(setups - np.log([asked[role][rows[0]] for role in law.setup])).sum(axis=1)
        curve, along = curves[int(gaps.argmin())], np.log(asked[law.progress][rows])
        stages, stage = np.unique(np.log(curve[law.progress]), return_inverse=True)
        values[rows] = np.interp(along, stages, np.bincount(stage, curve[law.outcome]) / np.bincount(stage))
        distances[rows] = np.abs(along - np.clip(along, stages[0], stages[-1]))
    return values, distances


def _trial(law: Law, points: Points, held: Array, along: str) -> Trial | None:
    seen, asked = points.where(~held), points.where(held)
    if not held.any() or len(seen) <= (solver := Solver(law, seen)).unknowns:
        return None
    truth = asked[law.outcome]
    forecast = Curves.of(law, seen, [solver.parameters(solver.best())]).best(asked.columns)
    naive, distances = naive_forecast(law, seen, asked)
    if along == "params":
        distances = np.log(asked["params"] / seen.sizes[-1])
    errors, error = law.error(forecast, truth), np.mean(np.abs(forecast - truth))
    curves = [rows[np.argsort(asked[law.progress][rows])] for rows in members(asked.labels(law.setup))]
    drifts = [third.mean() for rows in curves for third in np.array_split(errors[rows], min(3, len(rows)))]
    return Trial(
        points=len(asked),
        curves=len(curves),
        error=float(error),
        relative_error=float(error / max(np.mean(np.abs(truth)), 1e-12)),
        naive_error=float(np.mean(np.abs(naive - truth))),
        bias=float(np.mean(forecast - truth)),
        drift=float(np.sqrt(np.mean(np.square(drifts)))),
        reach=float(np.exp(distances.mean())),
    )
