"""Fits a law to points: solves it, bootstraps its intervals, back-tests it, and says what is in doubt."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import chdtri

from posttrain.core.errors import UserError
from posttrain.core.text import counted
from posttrain.scaling.laws import Law
from posttrain.scaling.points import Array, Points, members
from posttrain.scaling.result import FORMAT, Backtest, Fit, Parameter, State, Trial, efficiencies, findings
from posttrain.scaling.solver import Curves, Solution, Solver, interval

DRAWS = 200
SIZES_TO_EXTRAPOLATE = 3
_IN_STEP = 0.995
"""Two inputs whose logs correlate more than this are taken to have moved together."""
_POOR_R2 = 0.1
_WRONG_WAY = -0.5
_LOOSE_SHAPE, _LOOSE_COEFFICIENT = 10, 1000
"""The ratio of an interval's ends beyond which it says next to nothing."""
_RANK_TOLERANCE = 1e-7
_MAX_BLOCKS = 8
_MIN_FREEDOM = 1.5
_MIN_VISIBLE = 0.1
"""Where the fit absorbs more than nine tenths of a cluster's error, the level below supplies the rest."""


def fit_law(law: Law, points: Points) -> Fit:
    points = _in_order(law, points)
    solver = Solver(law, points)
    _check_enough(solver)
    best = solver.best()
    outcomes, cluster = resample(solver, best, DRAWS)
    solutions = [best, *(solver.refit(best, outcome) for outcome in outcomes)]
    curves = Curves.of(law, points, [solver.parameters(solution) for solution in solutions])

    parameters, tested = _estimates(solver, best, curves), backtest(law, points)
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
        resampled_by=cluster,
        efficiency=sizes,
        findings=tuple(findings(points, sizes, parameters["n0"]) if sizes else ()),
        warnings=(*misfits(law, points, r2), *_warnings(solver, parameters, tested, cluster)),
        columns={},
        rejected=(),
        state=State.of(curves),
    )


def _in_order(law: Law, points: Points) -> Points:
    """Sorts the points, so that the order of the source's rows cannot change the bootstrap's draws."""
    ordered = points.where(np.lexsort([points[role] for role in (law.outcome, *law.inputs[::-1])]))
    return replace(ordered, columns=dict(sorted(ordered.columns.items())))


def _check_enough(solver: Solver) -> None:
    law, points = solver.law, solver.points
    settings = len(members(points.labels(law.inputs)))
    if len(points) <= solver.unknowns or settings < solver.unknowns or np.ptp(points[law.progress]) == 0:
        stages = len(np.unique(points[law.progress]))
        otherwise = ", or fit the training reward with --column score=reward" if law.for_rl else ""
        raise UserError(
            f"Too few data for {law.name}: {counted(len(points), 'point')} at {counted(stages, 'value')} of "
            f"{law.progress}. Evaluate each run at 8 or more stages (in our trainers, with --eval-every)"
            f"{otherwise}."
        )
    if np.ptp(solver.outcome) == 0:
        raise UserError(
            f"The {law.outcome} is {solver.outcome[0]:g} throughout, so there is no trend to fit."
        )


def _r2(fitted: Array, outcome: Array) -> float:
    return float(1 - np.mean((fitted - outcome) ** 2) / np.var(outcome))


def resample(solver: Solver, solution: Solution, draws: int) -> tuple[Array, str]:
    """Returns other outcomes that the runs might have had, as (draws, points), and the kind of cluster used.

    This is a wild cluster bootstrap. The residuals of a block, a run or a size share one random multiplier,
    which keeps their correlation. With few clusters, that alone gives intervals far too narrow. So residuals
    are enlarged by what the fit absorbed, and the multipliers have Student's tails (Bell and McCaffrey,
    2002).
    """
    random = np.random.default_rng(0)
    basis, strength, axes = np.linalg.svd(solver.jacobian(solution), full_matrices=False)
    rank = int(np.sum(strength > _RANK_TOLERANCE * strength[0]))
    basis, shape_axes = basis[:, :rank], (axes[:rank].T / strength[:rank])[: len(solver.law.shape)]

    residuals = (solver.outcome - solution.fitted) * solver.weights
    freedom = max(len(residuals) - rank, 1)
    noise = _student(random, draws, len(residuals), freedom) * np.sqrt(residuals @ residuals / freedom)
    used = ""
    for name, labels in _levels(solver).items():
        clusters = [_Cluster(rows, basis) for rows in members(labels)]
        supported = _degrees_of_freedom(clusters, shape_axes)
        if supported >= _MIN_FREEDOM or name == "block":  # checkpoints are never taken to be independent
            multipliers = _student(random, draws, len(clusters), max(supported, _MIN_FREEDOM))
            for cluster, own in zip(clusters, multipliers.T, strict=True):
                noise[:, cluster.rows] = cluster.redraw(residuals, own, noise)
            used = name
    return solution.fitted + noise / solver.weights, used


class _Cluster:
    """Some points, and the directions among them along which the fit follows their errors."""

    def __init__(self, rows: Array, basis: Array) -> None:
        self.rows = rows
        self.directions, overlap, self.in_basis = np.linalg.svd(basis[rows], full_matrices=False)
        self.absorbed = np.minimum(overlap**2, 1)
        self.gain = np.maximum(1 - self.absorbed, _MIN_VISIBLE) ** -0.5

    def redraw(self, residuals: Array, multipliers: Array, finer: Array) -> Array:
        """From residuals (points,), multipliers (draws,) and the finer level's noise (draws, points), returns
        this cluster's noise as (draws, rows)."""
        own = residuals[self.rows]
        enlarged = own + self.directions @ ((self.gain - 1) * (own @ self.directions))
        hidden = np.sqrt(np.maximum(1 - (1 - self.absorbed) * self.gain**2, 0))
        from_below = (finer[:, self.rows] @ self.directions * hidden) @ self.directions.T
        return np.outer(multipliers, enlarged) + from_below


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


def _degrees_of_freedom(clusters: list[_Cluster], axes: Array) -> float:
    """Satterthwaite's count of the independent errors behind a parameter's variance; the median of them."""
    counts = []
    for axis in axes:
        pulls = [(cluster, cluster.in_basis @ axis * cluster.gain) for cluster in clusters]
        own = np.array([cluster.absorbed @ pull**2 for cluster, pull in pulls])
        shared = np.array([(cluster.absorbed * pull) @ cluster.in_basis for cluster, pull in pulls])
        lost = np.sum(shared**2, axis=1)
        if (visible := np.sum(own - lost)) > 1e-6 * (axis @ axis) > 0:
            counts.append(visible**2 / (own @ own - 2 * own @ lost + np.sum((shared.T @ shared) ** 2)))
    return float(np.median(counts)) if counts else 0.0


def _estimates(solver: Solver, solution: Solution, curves: Curves) -> dict[str, Parameter]:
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
    """Returns the parameters whose change could be made up for by others, leaving the fit as it is."""
    jacobian = solver.jacobian(solution)
    _, strength, axes = np.linalg.svd(jacobian, full_matrices=len(jacobian) < jacobian.shape[1])
    unseen = axes[np.sum(strength > _RANK_TOLERANCE * strength[0]) :]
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
    """Returns the per-size coefficients. They are never in doubt, as each size's own points fix them."""
    return set(solver.terms if solver.law.per_size else ())


def _range(solver: Solver, name: str) -> tuple[float, float | None]:
    if name in solver.law.shape:
        return solver.law.shape[name].bounds(solver.points)
    return solver.level_limits() if solver.law.levels and name in solver.terms else (0, None)


def backtest(law: Law, points: Points) -> Backtest:
    """Fits again without the late steps, and without the largest size, and forecasts what was hidden."""
    return Backtest(
        steps=_trial(law, points, late_steps(law, points), along=law.progress),
        size=_trial(law, points, largest_size(law, points), along="params"),
    )


def late_steps(law: Law, points: Points) -> Array:
    """Marks the second half of each curve's training, but only a quarter to a half of its points."""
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
    """Forecasts each point as the most similar curve's value at that stage, or as its last value. Also
    returns how far each point lies beyond that curve, as a log ratio."""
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


def _warnings(
    solver: Solver, parameters: dict[str, Parameter], tested: Backtest, cluster: str
) -> Iterator[str]:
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
    if cluster == "block" and len(np.unique(points.run)) + len(points.sizes) > 2:
        yield "The runs are too few to show how runs differ, so the intervals hold only the noise along them."
    if law.one_size and len(points.sizes) > 1:
        yield f"One curve was fitted to {len(points.sizes)} sizes. Use --group to give each its own."
    if "params" in law.inputs and points.sizes[-1] < 1000:
        yield "The sizes are under 1,000. If they are billions, write 7B, or head the column 'params (B)'."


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
        advice = (
            " If it is an accuracy or a reward, name it with --column score=NAME." if law.per_size else ""
        )
        yield f"The {law.outcome} gets worse with training, which {law.name} cannot describe.{advice}"
    elif r2 < _POOR_R2:
        advice = " If the runs differ in kind, use --group run." if len(np.unique(points.run)) > 1 else ""
        yield f"The law explains next to nothing of these points (R² {r2:.2f}).{advice}"
