"""The one fitter: a search over a law's shape, with its coefficients solved exactly at every step."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import leastsq, nnls

from posttrain.scaling.law import Law
from posttrain.scaling.points import Array, Points
from posttrain.scaling.quantities import short

_SCANNED, _DESCENDED = 256, 8
_MAX_REWEIGHTINGS = 400
_STIFF = 1e5


@dataclass(frozen=True)
class Solution:
    angles: Array
    """The free shape parameters. Each is a cosine between its log bounds, so the search needs no limits."""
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
        return {
            name: float(value)
            for name, value in ({n: shape[n] for n in self.law.shape} | coefficients).items()
        }

    def jacobian(self, solution: Solution) -> Array:
        """How the weighted fit moves with each of `parameters`. Columns have length 1 or 0."""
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
        terms = self.law.terms(self.inputs, shape)
        design = np.empty((len(terms), len(self.outcome)))
        for row, term in enumerate(terms.values()):
            design[row] = term
        return design

    def _combine(self, design: Array, coefficients: Array) -> Array:
        return coefficients[self._size] * design[0] if self.law.per_size else coefficients @ design

    def _cost(self, solution: Solution) -> float:
        return float(np.sum(((solution.fitted - self.outcome) * self.weights) ** 2))


def size_term(size: float) -> str:
    """The name of one size's own coefficient."""
    return f"E_{short(size)}"


def _boxed(design: Array, target: Array, low: float, high: float) -> Array:
    """Least squares between two bounds. Stiff rows tie each coefficient and its slack to the width, which
    lets `nnls` do the job several times as fast as `lsq_linear`."""
    rows, count = design.shape
    system = np.zeros((rows + count, 2 * count))
    system[:rows, :count] = design
    system[rows:, :count] = system[rows:, count:] = _STIFF * np.eye(count)
    wanted = np.concatenate([target - low * design.sum(axis=1), [_STIFF * (high - low)] * count])
    return np.minimum(low + nnls(system, wanted)[0][:count], high)
