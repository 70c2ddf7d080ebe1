"""Plans: the best use of a budget, or the cheapest way to a target, with the odds of each option."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from posttrain.core.errors import UserError
from posttrain.scaling.allocation import (
    FLOPS_PER_PARAMETER_TOKEN,
    Allocation,
    FreeSplit,
    GivenModels,
    least_budget,
)
from posttrain.scaling.backtest import SIZES_TO_EXTRAPOLATE
from posttrain.scaling.curves import interval
from posttrain.scaling.forecasting import FAR, Forecaster, Inputs
from posttrain.scaling.plan_result import Option, Plan
from posttrain.scaling.points import Array, Points, distinct, members
from posttrain.scaling.quantities import short, shown
from posttrain.scaling.rates import problems_available, rate

SAFE_REUSE = 25
ASSUMED_TOKENS_PER_SAMPLE = 1000
_RUNGS = 80
_HORIZON = 1e6
"""A target that needs this many times the dearest measured run is out of reach."""


@dataclass(frozen=True)
class Constraints:
    at: Inputs = field(default_factory=dict)
    models: Points | None = None
    pretrained: bool = False
    tokens_per_sample: float | None = None
    problems: float | None = None


class Planner:
    def __init__(self, forecaster: Forecaster, constraints: Constraints) -> None:
        self._forecaster, self._constraints, self._curves = forecaster, constraints, forecaster.curves
        self._law, self._points = self._curves.law, self._curves.points
        self._warnings: dict[str, None] = {}
        if self._law.direction < 0:
            raise UserError(f"{self._law.name} knows no costs. Plan with a law in data or in FLOPs.")
        self._is_priced = not self._points.counts_steps(self._law.progress)
        self._fixed = {role: value for role, value in constraints.at.items() if role not in self._law.setup}
        self._allocate: Callable[[Array], Allocation]
        if self._is_free():
            self._names, self._allocate = [""], FreeSplit(self._curves, self._fixed)
            tokens = sum(self._points[role] for role in self._law.inputs[1:])
            costs = FLOPS_PER_PARAMETER_TOKEN * self._points["params"] * tokens
            self._least, self._most = np.array([costs.min() / FAR]), np.array([costs.max() * _HORIZON])
        else:
            self._names, setups = self._models()
            unit_costs = np.array([self._unit_cost(setup.get("params")) for setup in setups])
            columns = {
                role: np.array([(each | self._fixed)[role] for each in setups])
                for role in setups[0] | self._fixed
            }
            self._allocate = GivenModels(self._law.progress, columns, unit_costs)
            self._least = unit_costs * [self._shortest(setup) for setup in setups]
            self._most = unit_costs * self._points[self._law.progress].max() * _HORIZON

    def for_budget(self, budget: float) -> Plan:
        self._need_prices()
        affordable = budget >= self._least * (1 - 1e-9)
        if not affordable.any():
            raise UserError(
                f"{budget:.3g} FLOPs buy less training than was ever measured. The fit holds from "
                f"{self._least.min():.3g}."
            )
        budgets = np.full((len(self._curves), len(self._names)), budget)
        return self._plan(np.where(affordable, budgets, np.inf), self._merits(budgets), budget, None)

    def for_target(self, target: float) -> Plan:
        if len(self._names) > 1 or isinstance(self._allocate, FreeSplit):
            self._need_prices()
        law, ladder = self._law, np.geomspace(self._least, self._most, _RUNGS)[:, None]
        ladder = np.repeat(ladder, len(self._curves), axis=1)
        merits = np.array([self._merits(budgets) for budgets in ladder])
        budgets = least_budget(ladder, merits - law.better * target)
        if np.isinf(budgets[0]).all():
            raise UserError(
                f"By this fit, a {law.outcome} of {shown(target)} is out of reach: a million times the "
                f"measured training gives {shown(law.better * merits[:, 0].max())}."
            )
        return self._plan(budgets, -budgets, None, target)

    def _need_prices(self) -> None:
        if not self._is_priced:
            raise UserError(
                f"This fit counts steps in place of {self._law.progress}, so it knows no costs. Fit again "
                "with --set params=N --set samples_per_step=N --set tokens_per_sample=N."
            )

    def _merits(self, budgets: Array) -> Array:
        """Outcomes, signed so that more is better. Each draw also errs as the back-tests suggest it may."""
        allocation = self._allocate(budgets)
        spreads = [self._forecaster.spread(_first(allocation, option)) for option in range(budgets.shape[1])]
        luck = np.random.default_rng(0).standard_normal(budgets.shape)  # the same at every budget
        luck[0] = 0
        return self._law.better * self._law.shifted(self._curves(allocation), luck * spreads)

    def _plan(self, budgets: Array, merits: Array, budget: float | None, target: float | None) -> Plan:
        feasible = np.isfinite(budgets)
        merits = np.where(feasible, merits, -np.inf)
        winners = merits[1:].argmax(axis=1)[feasible[1:].any(axis=1)]
        chances = np.bincount(winners, minlength=len(self._names)) / (len(merits) - 1)
        allocation = self._allocate(np.where(feasible, budgets, self._most))
        options = [
            self._option(allocation, index, budgets[:, index], float(chances[index]))
            for index in np.argsort(-merits[0], kind="stable").tolist()
            if feasible[0, index]
        ]
        self._forecaster.check(options[0].at)
        left_out = tuple(name for name, kept in zip(self._names, feasible[0], strict=True) if not kept)
        warnings = (*self._warnings, *self._cautions(options[0]))
        return Plan(
            self._law.name,
            self._law.outcome,
            budget,
            target,
            options[0],
            tuple(options[1:]),
            left_out,
            warnings,
        )

    def _option(self, allocation: Allocation, index: int, budgets: Array, chance: float) -> Option:
        law, at = self._law, _first(allocation, index)
        forecast = self._forecaster.forecast(at)
        varied = {role: values[:, index] for role, values in allocation.items() if values.ndim == 2}
        varied[law.progress] = np.where(np.isinf(budgets), np.inf, varied[law.progress])
        if self._is_priced:
            varied["flops"] = budgets
        ranges = {role: tuple(interval(draws).tolist()) for role, draws in varied.items()}

        def amount(role: str) -> float | None:
            each = rate(law, self._points, role, at.get("params"))
            return None if each is None else each * at[law.progress]

        steps, seconds = amount("step"), amount("seconds")
        problems = self._constraints.problems or problems_available(self._points)
        draws = amount("prompts") or amount("samples") or at.get("data")
        reuse = draws / problems if draws and problems and self._is_priced else None
        if "unique_tokens" in at:
            reuse = at[law.progress] / at["unique_tokens"]
        return Option(
            name=self._names[index],
            at=at,
            value=forecast.value,
            interval=forecast.interval,
            flops=float(budgets[0]) if self._is_priced else None,
            steps=None if steps is None else max(round(steps), 1),
            hours=None if seconds is None else seconds / 3600,
            reuse=reuse,
            chance=chance,
            intervals={role: ends for role, ends in ranges.items() if ends[0] < ends[1]},
            extrapolation=forecast.extrapolation,
        )

    def _cautions(self, best: Option) -> Iterator[str]:
        if (forecast := self._forecaster.forecast(best.at)).is_far:
            yield f"The plan is far from the data. {forecast.reach}"
        if best.reuse and best.reuse > SAFE_REUSE:
            yield (
                f"The data would be used {best.reuse:,.0f} times over. Up to {SAFE_REUSE} did no harm in "
                f"published RL runs, and 100 overfitted. Get {best.reuse / SAFE_REUSE:.3g} times as much."
            )
        if self._constraints.problems and best.reuse is None:
            yield "The runs count neither prompts nor samples, so --problems has no effect."

    def _is_free(self) -> bool:
        """Whether the plan may choose any size, as it may for a model that is yet to be pre-trained."""
        law, wanted = self._law, self._constraints
        is_pretraining = "tokens" in law.inputs or "pretrain_tokens" in law.inputs
        if not is_pretraining or wanted.pretrained or wanted.models or wanted.at.keys() & law.setup:
            return False
        for role in law.setup:
            if len(distinct(self._points[role])) < SIZES_TO_EXTRAPOLATE:
                self._warnings[
                    f"With so few values of {role}, the plan chooses among the measured models."
                ] = None
                return False
        return True

    def _models(self) -> tuple[list[str], list[Inputs]]:
        law, at, listed = self._law, self._constraints.at, self._constraints.models
        models = listed or self._forecaster.matching(at)
        if not len(models):
            setup = self._forecaster.inputs(at | {law.progress: 1})
            return [short(setup["params"])], [{role: setup[role] for role in law.setup}]
        names, setups = [], []
        for rows in members(models.labels(law.setup, *([models.run] if listed else []))):
            setups.append({role: float(models[role][rows[0]]) for role in law.setup})
            by_name = listed or len(law.setup) > 1
            names.append((by_name and str(models.run[rows[0]])) or " ".join(map(shown, setups[-1].values())))
        return names, setups

    def _shortest(self, setup: Inputs) -> float:
        """The least training that the fit speaks for."""
        return float((self._forecaster.matching(setup) or self._points)[self._law.progress].min())

    def _unit_cost(self, params: float | None) -> float:
        law, tokens = self._law, self._constraints.tokens_per_sample
        if params is None or law.progress == "flops" or not self._is_priced:
            return 1.0
        if law.counts_tokens:
            tokens = 1
        if tokens is None and (measured := rate(law, self._points, "flops", params)):
            return measured
        if tokens is None:
            tokens = ASSUMED_TOKENS_PER_SAMPLE
            self._warnings[
                f"Costs assume {tokens:,} tokens a sample. Give yours with --tokens-per-sample."
            ] = None
        return FLOPS_PER_PARAMETER_TOKEN * params * tokens


def _first(allocation: Allocation, option: int) -> Inputs:
    """One option's inputs under the best fit."""
    rows = {role: np.atleast_2d(values)[0] for role, values in allocation.items()}
    return {role: float(row[option]) for role, row in rows.items()}
