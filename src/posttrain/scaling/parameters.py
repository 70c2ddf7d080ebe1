"""The parameters as they are reported: with intervals, and with doubts where the data cannot fix them."""

from dataclasses import dataclass

import numpy as np

from posttrain.scaling.curves import Curves, interval
from posttrain.scaling.points import Array
from posttrain.scaling.resampling import RANK_TOLERANCE
from posttrain.scaling.solver import Solution, Solver

_LOOSE_SHAPE, _LOOSE_COEFFICIENT = 10, 1000
"""The ratio of an interval's ends beyond which it says next to nothing."""


@dataclass(frozen=True)
class Parameter:
    value: float
    interval: tuple[float, float | None]
    """With None for no upper end."""
    identified: bool


def estimate(solver: Solver, solution: Solution, curves: Curves) -> dict[str, Parameter]:
    free = _undetermined(solver, solution)
    doubtful = free | {name for name, draws in curves.parameters.items() if _is_loose(solver, name, draws)}
    published = solver.law.published(curves.parameters)
    replaced = curves.parameters.keys() - published.keys()
    estimates = {}
    for name, draws in published.items():
        behind = {name} if name in curves.parameters else replaced
        low, high = interval(draws).ravel().tolist()
        if behind & free:
            low, high = _range(solver, name)
        estimates[name] = Parameter(draws[0].item(), (low, high), identified=not behind & doubtful)
    return estimates


def _undetermined(solver: Solver, solution: Solution) -> set[str]:
    """Those that could change, with others making up for it, and leave the fit exactly as it is."""
    jacobian = solver.jacobian(solution)
    _, strength, axes = np.linalg.svd(jacobian, full_matrices=len(jacobian) < jacobian.shape[1])
    unseen = axes[np.sum(strength > RANK_TOLERANCE * strength[0]) :]
    names = np.array(list(solver.parameters(solution)))
    return {*solver.held, *names[np.linalg.norm(unseen, axis=0) > 1e-3].tolist()} - _intercepts(solver)


def _is_loose(solver: Solver, name: str, draws: Array) -> bool:
    law, (low, high) = solver.law, interval(draws).ravel()
    if name in law.shape:
        least, most = law.shape[name].bounds(solver.points)
        return bool(high > low * _LOOSE_SHAPE or not least * 1.01 < draws[0, 0] < most / 1.01)
    if law.levels:
        return bool(high - low > np.ptp(solver.outcome) / 2)
    return name not in _intercepts(solver) and bool(high > low * _LOOSE_COEFFICIENT)


def _intercepts(solver: Solver) -> set[str]:
    """Each size's own points fix its coefficient."""
    return set(solver.terms if solver.law.per_size else ())


def _range(solver: Solver, name: str) -> tuple[float, float | None]:
    if name in solver.law.shape:
        return solver.law.shape[name].bounds(solver.points)
    return solver.level_limits() if solver.law.levels and name in solver.terms else (0, None)
