"""Other outcomes that the same runs might have had: a wild bootstrap by size, by run and by block.

A unit's residuals stay together and get one random multiplier, which keeps whatever correlation they have.
With the handful of units that people can afford, that alone gives intervals far too narrow. So residuals
are enlarged by what the fit absorbed, and the multipliers have Student's tails (Bell and McCaffrey, 2002).
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri

from posttrain.scaling.points import Array, members
from posttrain.scaling.solver import Solution, Solver

RANK_TOLERANCE = 1e-7
_MAX_BLOCKS = 8
_MIN_FREEDOM = 1.5
_MIN_VISIBLE = 0.1
"""Where the fit absorbs more than nine tenths of a unit's error, the level below supplies the rest."""


@dataclass(frozen=True)
class Resampled:
    outcomes: Array
    """A row for each draw."""
    unit: str
    """The largest unit that there were enough of."""


class _Unit:
    """Some points, and the directions among them along which the fit follows their errors."""

    def __init__(self, rows: Array, basis: Array) -> None:
        self.rows = rows
        self.directions, overlap, self.in_basis = np.linalg.svd(basis[rows], full_matrices=False)
        self.absorbed = np.minimum(overlap**2, 1)
        self.gain = np.maximum(1 - self.absorbed, _MIN_VISIBLE) ** -0.5

    def redraw(self, residuals: Array, multipliers: Array, finer: Array) -> Array:
        own = residuals[self.rows]
        enlarged = own + self.directions @ ((self.gain - 1) * (own @ self.directions))
        hidden = np.sqrt(np.maximum(1 - (1 - self.absorbed) * self.gain**2, 0))
        from_below = (finer[:, self.rows] @ self.directions * hidden) @ self.directions.T
        return np.outer(multipliers, enlarged) + from_below


def resample(solver: Solver, solution: Solution, draws: int) -> Resampled:
    random = np.random.default_rng(0)
    basis, strength, axes = np.linalg.svd(solver.jacobian(solution), full_matrices=False)
    rank = int(np.sum(strength > RANK_TOLERANCE * strength[0]))
    basis, shape_axes = basis[:, :rank], (axes[:rank].T / strength[:rank])[: len(solver.law.shape)]

    residuals = (solver.outcome - solution.fitted) * solver.weights
    freedom = max(len(residuals) - rank, 1)
    noise = _student(random, draws, len(residuals), freedom) * np.sqrt(residuals @ residuals / freedom)
    used = ""
    for name, labels in _levels(solver).items():
        units = [_Unit(rows, basis) for rows in members(labels)]
        supported = _degrees_of_freedom(units, shape_axes)
        if supported >= _MIN_FREEDOM or name == "block":  # checkpoints are never taken to be independent
            multipliers = _student(random, draws, len(units), max(supported, _MIN_FREEDOM))
            for unit, own in zip(units, multipliers.T, strict=True):
                noise[:, unit.rows] = unit.redraw(residuals, own, noise)
            used = name
    return Resampled(solution.fitted + noise / solver.weights, used)


def _levels(solver: Solver) -> dict[str, Array]:
    """Labels for the points, from the finest grouping to the coarsest."""
    law, points = solver.law, solver.points
    run = points.labels(law.setup, points.run, points.size_index)
    block = np.zeros(len(points), int)
    for rows in members(run):
        count = min(_MAX_BLOCKS, int(np.ceil(np.sqrt(len(rows)))))
        block[rows[np.argsort(points[law.progress][rows])]] = np.arange(len(rows)) * count // len(rows)
    levels = {"block": points.labels((), run, block), "run": run, "size": points.size_index}
    if run.max() == points.size_index.max():
        del levels["run"]
    return levels


def _student(random: np.random.Generator, draws: int, count: int, freedom: float) -> Array:
    """Rows of a multivariate t. They come in opposite pairs on evenly spread scales, to steady the tails."""
    pairs = draws // 2
    scales = np.sqrt(freedom / chdtri(freedom, (random.permutation(pairs) + 0.5) / pairs))
    half = random.standard_normal((pairs, count)) * scales[:, None]
    return np.vstack([half, -half])


def _degrees_of_freedom(units: list[_Unit], axes: Array) -> float:
    """Satterthwaite's count of the independent errors behind a parameter's variance; the median of them."""
    counts = []
    for axis in axes:
        pulls = [(unit, unit.in_basis @ axis * unit.gain) for unit in units]
        own = np.array([unit.absorbed @ pull**2 for unit, pull in pulls])
        shared = np.array([(unit.absorbed * pull) @ unit.in_basis for unit, pull in pulls])
        lost = np.sum(shared**2, axis=1)
        if (visible := np.sum(own - lost)) > 1e-6 * (axis @ axis) > 0:
            counts.append(visible**2 / (own @ own - 2 * own @ lost + np.sum((shared.T @ shared) ** 2)))
    return float(np.median(counts)) if counts else 0.0
