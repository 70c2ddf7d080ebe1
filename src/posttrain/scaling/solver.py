"""Solves for a law's parameters, and evaluates the fitted curves.

The method is variable projection: the search runs over the shape parameters alone, and at each try the
coefficients are solved exactly, by linear least squares.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import leastsq, nnls

from posttrain.core.statistics import CONFIDENCE
from posttrain.scaling.laws import Law
from posttrain.scaling.points import Array, Points, Values, is_among, members, nearest
from posttrain.scaling.quantities import short

_SCANNED, _DESCENDED = 256, 8
_MAX_REWEIGHTINGS = 400
_STIFF = 1e5


@dataclass(frozen=True)
class Solution:
    angles: Array
    """The free shape parameters. Each moves between its log bounds as the cosine of its angle, so the search
    itself needs no bounds."""
    coefficients: Array
    fitted: Array


class Solver:
    def __init__(self, law: Law, points: Points) -> None:
        self.law, self.points = law, points
        self.inputs, self.outcome = law.effective(points.columns), points[law.outcome]
        held = {name: shape.held_at(points) for name, shape in law.shape.items()}
        self.held = {name: value for name, value in held.items() if value is not None}
        self._free = [name for name in law.shape if name not in self.held]
        self._log_bounds = np.log([law.shape[name].bounds(points) for name in self._free]).reshape(-1, 2).T
        self._size = points.size_index
        self.weights = 1 / self.outcome if law.log_huber else np.ones(len(points))
        self.terms = list(law.terms(self.inputs, self._shape(np.ones(len(self._free)))))
        if law.per_size:
            self.weights /= np.sqrt(np.bincount(self._size))[self._size]
            self.terms = [size_term(size) for size in points.sizes]

    @property
    def unknowns(self) -> int:
        return len(self._free) + len(self.terms)

    def best(self, seed: int = 0) -> Solution:
        """Scan the whole range, and descend from the most promising places. The seed must not matter."""
        starts = np.arccos(np.random.default_rng(seed).uniform(-1, 1, (_SCANNED, len(self._free))))
        scanned = sorted((self._project(at, self.outcome, self.weights) for at in starts), key=self._cost)
        descended = (
            self._descend(start.angles, self.outcome, self.weights) for start in scanned[:_DESCENDED]
        )
        best = min(descended, key=self._cost)
        return self._robustly(best, self.law.log_huber) if self.law.log_huber else best

    def refit(self, near: Solution, outcome: Array) -> Solution:
        """The least-squares fit to other outcomes at the same inputs."""
        off_the_bounds = np.arccos(np.clip(np.cos(near.angles), -0.98, 0.98))  # a cosine is flat at its ends
        return self._descend(off_the_bounds, outcome, self.weights, tolerance=1e-5)

    def parameters(self, solution: Solution) -> dict[str, float]:
        shape = self._shape(solution.angles)
        coefficients = dict(zip(self.terms, solution.coefficients, strict=True))
        ordered = {name: shape[name] for name in self.law.shape} | coefficients
        return {name: float(value) for name, value in ordered.items()}

    def jacobian(self, solution: Solution) -> Array:
        """Returns how the weighted fit moves with each parameter, as (points, parameters). Each column is
        scaled to length 1, unless it is 0."""
        shape, columns = self._shape(solution.angles), []
        for name in self.law.shape:
            up, down = (self._design(shape | {name: shape[name] * np.exp(step)}) for step in (1e-4, -1e-4))
            columns.append(self._combine(up - down, solution.coefficients))
        design = self._design(shape)
        if self.law.per_size:
            design = design * (self._size == np.arange(len(self.terms))[:, None])
        weighted = np.vstack([columns, design]).T * self.weights[:, None]
        return weighted / (np.linalg.norm(weighted, axis=0) + 1e-300)

    def _descend(self, start: Array, outcome: Array, weights: Array, tolerance: float = 1e-12) -> Solution:
        def residuals(angles: Array) -> Array:
            return (self._project(angles, outcome, weights).fitted - outcome) * weights

        if self._free:
            start = leastsq(residuals, start, ftol=tolerance, xtol=tolerance, factor=1, full_output=True)[0]
        return self._project(start, outcome, weights)

    def _robustly(self, solution: Solution, delta: float) -> Solution:
        """Reweighted least squares, whose fixed point is the least Huber loss on log residuals."""
        for _ in range(_MAX_REWEIGHTINGS):
            fitted = solution.fitted
            residuals = np.log(self.outcome / fitted)
            weights = 1 / (fitted * np.sqrt(np.maximum(np.abs(residuals), delta)))
            solution = self._descend(solution.angles, fitted * (1 + residuals), weights, tolerance=1e-9)
            if np.allclose(solution.fitted, fitted, rtol=1e-7, atol=0):
                break
        return solution

    def _project(self, angles: Array, outcome: Array, weights: Array) -> Solution:
        """Solves for the best coefficients at one shape."""
        design = self._design(self._shape(angles))
        weighted, target = design * weights, outcome * weights
        if self.law.per_size:
            overlap, length = (
                np.bincount(self._size, weighted[0] * other) for other in (target, weighted[0])
            )
            coefficients = np.maximum(overlap / length, 1e-300)
        elif self.law.levels:
            coefficients = _boxed(weighted.T, target, *self.level_limits())
        else:
            lengths = np.sqrt(np.einsum("ij,ij->i", weighted, weighted)) + 1e-300
            coefficients = nnls(weighted.T / lengths, target)[0] / lengths
        return Solution(angles, coefficients, self._combine(design, coefficients))

    def level_limits(self) -> tuple[float, float]:
        """The outcome's own limits. A reward has none, so it gets some well clear of what was seen."""
        low, high = self.points.limits
        if np.isfinite(high):
            return low, high
        room = 3 * np.ptp(self.outcome)
        return max(low, self.outcome.min() - room), self.outcome.max() + room

    def _shape(self, angles: Array) -> dict[str, float]:
        low, high = self._log_bounds
        values = np.exp(low + (high - low) * (1 + np.cos(angles)) / 2)
        return dict(zip(self._free, values.tolist(), strict=True)) | self.held

    def _design(self, shape: dict[str, float]) -> Array:
        """Returns the value of each term at each point, as (terms, points)."""
        terms = self.law.terms(self.inputs, shape)
        design = np.empty((len(terms), len(self.outcome)))
        for row, term in enumerate(terms.values()):
            design[row] = term
        return design

    def _combine(self, design: Array, coefficients: Array) -> Array:
        return coefficients[self._size] * design[0] if self.law.per_size else coefficients @ design

    def _cost(self, solution: Solution) -> float:
        return float(np.sum(((solution.fitted - self.outcome) * self.weights) ** 2))


def _boxed(design: Array, target: Array, low: float, high: float) -> Array:
    """Least squares between two bounds. Stiff rows tie each coefficient and its slack to the width, which
    lets `nnls` do the job several times as fast as `lsq_linear`."""
    rows, count = design.shape
    system = np.zeros((rows + count, 2 * count))
    system[:rows, :count] = design
    system[rows:, :count] = system[rows:, count:] = _STIFF * np.eye(count)
    wanted = np.concatenate([target - low * design.sum(axis=1), [_STIFF * (high - low)] * count])
    return np.minimum(low + nnls(system, wanted)[0][:count], high)


def size_term(size: float) -> str:
    """The name of one size's own coefficient."""
    return f"E_{short(size)}"


@dataclass(frozen=True)
class Curves:
    """A law with values for its parameters: those of the best fit, and those of each bootstrap draw."""

    law: Law
    points: Points
    parameters: dict[str, Array]
    """Each has shape (curves, 1). Row 0 is the best fit, and any other rows are the draws."""

    @classmethod
    def of(cls, law: Law, points: Points, fits: Sequence[Values]) -> Self:
        return cls(law, points, {name: np.array([[fit[name]] for fit in fits]) for name in fits[0]})

    def __len__(self) -> int:
        return len(next(iter(self.parameters.values())))

    def __call__(self, inputs: Values) -> Array:
        """Returns the outcome as (curves, points). It is not clipped to the outcome's limits."""
        terms = self.law.terms(self.law.effective(inputs), self.parameters)
        if self.law.per_size:
            return self._coefficient(inputs["params"]) * terms["E"]
        return sum((self.parameters[name] * term for name, term in terms.items()), np.zeros(1))

    def best(self, inputs: Values) -> Array:
        only = replace(self, parameters={name: values[:1] for name, values in self.parameters.items()})
        return np.clip(only(inputs)[0], *self.points.limits)

    def with_pilot(self, pilot: Points) -> Self:
        """The same shapes, with a coefficient for each size of `pilot`."""
        points, parameters = Points.joined([self.points, pilot]), dict(self.parameters)
        for rows in members(pilot.size_index):
            run = pilot.where(rows)
            term = self.law.terms(run.columns, self.parameters)["E"]
            name = size_term(points.sizes[nearest(points.sizes, run["params"])][0])
            parameters[name] = (term @ run[self.law.outcome] / np.sum(term**2, axis=1))[:, None]
        return replace(self, points=points, parameters=parameters)

    def _coefficient(self, params: Array) -> Array:
        """A fitted size has its own. For another, the loss mid-run follows the line through its neighbours.

        The coefficient itself would not do: it is the loss after one sample, far from any measurement.
        """
        sizes = self.points.sizes
        own = np.hstack([self.parameters[size_term(size)] for size in sizes])
        params = np.broadcast_to(params, (len(self), np.shape(params)[-1]))
        closest = np.take_along_axis(own, nearest(sizes, params), axis=1)
        if len(sizes) == 1:
            return closest
        level = np.log(own * self._mid_run(sizes))
        above = np.clip(np.searchsorted(sizes, params), 1, len(sizes) - 1)
        share = np.log(params / sizes[above - 1]) / np.log(sizes[above] / sizes[above - 1])
        low, high = (np.take_along_axis(level, side, axis=1) for side in (above - 1, above))
        modelled = np.exp(low + share * (high - low)) / self._mid_run(params)
        return np.where(is_among(sizes, params), closest, modelled)

    def _mid_run(self, params: Array) -> Array:
        law = self.law
        middle = np.exp(np.mean(np.log(law.stage(self.points.columns))))
        progress = middle / law.stage({"params": params, law.progress: 1})
        return law.terms({"params": params, law.progress: progress}, self.parameters)["E"]


def interval(draws: Array) -> Array:
    """Turns (curves, ...) into (2, ...): the draws' central interval, stretched to hold the best fit."""
    tail = (1 - CONFIDENCE) / 2
    ordered, outside = np.sort(draws[1:], axis=0), max(round(tail * len(draws)) - 1, 0)
    return np.array([np.minimum(ordered[outside], draws[0]), np.maximum(ordered[-1 - outside], draws[0])])
