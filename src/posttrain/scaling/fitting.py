"""From points to a fit: solve, resample, back-test, and say what is in doubt."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from posttrain.core.errors import UserError
from posttrain.core.words import counted
from posttrain.scaling.backtest import Backtest, backtest
from posttrain.scaling.curves import Curves
from posttrain.scaling.findings import efficiencies, findings
from posttrain.scaling.law import Law
from posttrain.scaling.parameters import Parameter, estimate
from posttrain.scaling.points import Array, Points, members
from posttrain.scaling.resampling import resample
from posttrain.scaling.result import FORMAT, Fit, State
from posttrain.scaling.solver import Solver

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
