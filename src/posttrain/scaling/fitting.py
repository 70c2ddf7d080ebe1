"""The parameters as they are reported: with intervals, and with doubts where the data cannot fix them.

Other outcomes that the same runs might have had: a wild bootstrap by size, by run and by block.

A unit's residuals stay together and get one random multiplier, which keeps whatever correlation they have.
With the handful of units that people can afford, that alone gives intervals far too narrow. So residuals
are enlarged by what the fit absorbed, and the multipliers have Student's tails (Bell and McCaffrey, 2002).

From points to a fit: solve, resample, back-test, and say what is in doubt.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtri

from posttrain.core.errors import UserError
from posttrain.core.text import counted
from posttrain.scaling.backtest import Backtest, backtest
from posttrain.scaling.findings import efficiencies, findings
from posttrain.scaling.laws import Law
from posttrain.scaling.points import Array, Points, members
from posttrain.scaling.result import FORMAT, Fit, State
from posttrain.scaling.solver import Curves, Parameter, Solution, Solver, interval

_LOOSE_SHAPE, _LOOSE_COEFFICIENT = 10, 1000
"""The ratio of an interval's ends beyond which it says next to nothing."""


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


DRAWS = 200
_IN_STEP = 0.995
_POOR_R2 = 0.1
_WRONG_WAY = -0.5


def fit_law(law: Law, points: Points) -> Fit:
    points = _in_order(law, points)
    solver = Solver(law, points)
    _check_enough(solver)
    best = solver.best()
    resampled = resample(solver, best, DRAWS)
    solutions = [best, *(solver.refit(best, outcome) for outcome in resampled.outcomes)]
    curves = Curves.of(law, points, [solver.parameters(solution) for solution in solutions])

    parameters, tested = estimate(solver, best, curves), backtest(law, points)
    sizes = efficiencies(curves) if law.per_size else ()
    size_means = np.bincount(points.size_index, solver.outcome) / np.bincount(points.size_index)
    r2 = _r2(best.fitted, solver.outcome)
    return Fit(
        format=FORMAT,
        law=law.name,
        formula=law.formula,
        parameters=parameters,
        r2=r2,
        r2_of_size_alone=_r2(size_means[points.size_index], solver.outcome) if len(size_means) > 1 else None,
        backtest=tested,
        points=len(points),
        resampled_by=resampled.unit,
        efficiency=sizes,
        findings=tuple(findings(points, sizes, parameters["n0"]) if sizes else ()),
        warnings=(*misfits(law, points, r2), *_warnings(solver, parameters, tested, resampled.unit)),
        columns={},
        rejected=(),
        state=State.of(curves),
    )


def entangled(law: Law, points: Points) -> list[tuple[str, str]]:
    """The pairs of inputs that only ever changed together, so that their effects cannot be told apart."""
    varied = [role for role in law.inputs if np.ptp(np.log(points[role])) > 0.1]
    pairs = itertools.combinations(varied, 2)
    return [(a, b) for a, b in pairs if abs(np.corrcoef(np.log([points[a], points[b]]))[0, 1]) > _IN_STEP]


def misfits(law: Law, points: Points, r2: float) -> Iterator[str]:
    """Signs that the law does not describe these points at all."""
    curve = points.labels(law.setup)
    along, outcome = (
        values - (np.bincount(curve, values) / np.bincount(curve))[curve]
        for values in (law.direction * np.log(points[law.progress]), law.better * points[law.outcome])
    )
    if along @ outcome < _WRONG_WAY * np.linalg.norm(along) * np.linalg.norm(outcome):
        advice = " If it is an accuracy or a reward, name it with --column score=NAME." * law.per_size
        yield f"The {law.outcome} gets worse with training, which {law.name} cannot describe.{advice}"
    elif r2 < _POOR_R2:
        advice = " If the runs differ in kind, use --group run." * (len(np.unique(points.run)) > 1)
        yield f"The law explains next to nothing of these points (R² {r2:.2f}).{advice}"


def _in_order(law: Law, points: Points) -> Points:
    """So that the order of the rows has no say in the draws."""
    ordered = points.where(np.lexsort([points[role] for role in (law.outcome, *law.inputs[::-1])]))
    return replace(ordered, columns=dict(sorted(ordered.columns.items())))


def _check_enough(solver: Solver) -> None:
    law, points = solver.law, solver.points
    settings = len(members(points.labels(law.inputs)))
    if len(points) <= solver.unknowns or settings < solver.unknowns or np.ptp(points[law.progress]) == 0:
        stages = len(np.unique(points[law.progress]))
        otherwise = ", or fit the training reward with --column score=reward" * law.name.startswith("rl-")
        raise UserError(
            f"Too few data for {law.name}: {counted(len(points), 'point')} at {counted(stages, 'value')} of "
            f"{law.progress}. Evaluate each run at 8 or more stages (in our trainers, with --eval-every)"
            f"{otherwise}."
        )
    if np.ptp(solver.outcome) == 0:
        raise UserError(
            f"The {law.outcome} is {solver.outcome[0]:g} throughout, so there is no trend to fit."
        )


def _warnings(solver: Solver, parameters: dict[str, Parameter], tested: Backtest, unit: str) -> Iterator[str]:
    law, points = solver.law, solver.points
    if doubtful := [name for name, parameter in parameters.items() if not parameter.identified]:
        lacking = {law.shape[name].role: law.shape[name].needs for name in solver.held}
        advice = " and ".join(f"{count} or more values of {role}" for role, count in lacking.items())
        yield (
            f"The data cannot identify {', '.join(doubtful)}: quite different values fit about as well. "
            f"It would help to have {advice or 'a wider range of runs, or less noise'}."
        )
    for first, second in entangled(law, points):
        yield f"In these runs {first} and {second} move together, so the fit cannot tell their effects apart."
    yield from tested.defeats()
    if unit == "block" and len(np.unique(points.run)) + len(points.sizes) > 2:
        yield "The runs are too few to show how runs differ, so the intervals hold only the noise along them."
    if law.name == "rl-sigmoid" and len(points.sizes) > 1:
        yield f"One curve was fitted to {len(points.sizes)} sizes. Use --group to give each its own."
    if "params" in law.inputs and points.sizes[-1] < 1000:
        yield "The sizes are under 1,000. If they are billions, write 7B, or head the column 'params (B)'."


def _r2(fitted: Array, outcome: Array) -> float:
    return float(1 - np.mean((fitted - outcome) ** 2) / np.var(outcome))
