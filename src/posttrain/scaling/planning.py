"""Plans: the best use of a budget, or the cheapest way to a target, with the odds of each option."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from posttrain.core.errors import UserError
from posttrain.scaling.allocation import Allocation, FreeSplit, least_budget
from posttrain.scaling.choices import Constraints, choices
from posttrain.scaling.curves import interval
from posttrain.scaling.forecasting import Forecaster, Inputs
from posttrain.scaling.plan_result import Option, Plan
from posttrain.scaling.points import Array
from posttrain.scaling.quantities import shown
from posttrain.scaling.rates import problems_available, rate

SAFE_REUSE = 25
_RUNGS = 80


class Planner:
    """Budgets and merits have a row for each of the fit's curves, and a column for each choice."""

    def __init__(self, forecaster: Forecaster, constraints: Constraints) -> None:
        self._forecaster, self._constraints, self._curves = forecaster, constraints, forecaster.curves
        self._law, self._points = self._curves.law, self._curves.points
        if self._law.direction < 0:
            raise UserError(f"{self._law.name} knows no costs. Plan with a law in data or in FLOPs.")
        self._is_priced = not self._points.counts(self._law.progress, "step")
        self._choices = choices(forecaster, constraints)

    def for_budget(self, budget: float) -> Plan:
        self._need_prices()
        affordable = budget >= self._choices.least
        if not affordable.any():
            raise UserError(
                f"{budget:.3g} FLOPs buy less training than was ever measured. The fit holds from "
                f"{self._choices.least.min():.3g}."
            )
        budgets = np.full((len(self._curves), len(affordable)), budget)
        return self._plan(np.where(affordable, budgets, np.inf), self._merits(budgets), budget=budget)

    def for_target(self, target: float) -> Plan:
        law, choices = self._law, self._choices
        if len(choices.names) > 1 or isinstance(choices.spend, FreeSplit):
            self._need_prices()
        ladder = np.geomspace(choices.least, choices.most, _RUNGS)[:, None].repeat(len(self._curves), axis=1)
        merits = np.array([self._merits(budgets) for budgets in ladder])
        budgets = least_budget(ladder, merits - law.better * target)
        if np.isinf(budgets[0]).all():
            raise UserError(
                f"By this fit, a {law.outcome} of {shown(target)} is out of reach: a million times the "
                f"measured training gives {shown(law.better * merits[:, 0].max())}."
            )
        plan = self._plan(budgets, -budgets, target=target)
        if merits[0, 0, budgets[0].argmin()] >= law.better * target:
            met = "The target is met from the least training that the fit speaks for. Less may do as well."
            return replace(plan, warnings=(*plan.warnings, met))
        return plan

    def _need_prices(self) -> None:
        if not self._is_priced:
            raise UserError(
                f"This fit counts steps in place of {self._law.progress}, so it knows no costs. Fit again "
                "with --set params=N --set samples_per_step=N --set tokens_per_sample=N."
            )

    def _merits(self, budgets: Array) -> Array:
        """Outcomes, signed so that more is better. Each draw also errs as the back-tests suggest it may."""
        allocation = self._choices.spend(budgets)
        spreads = [self._forecaster.spread(_first(allocation, choice)) for choice in range(budgets.shape[1])]
        luck = np.random.default_rng(0).standard_normal(budgets.shape)  # the same at every budget
        luck[0] = 0
        return self._law.better * self._law.shifted(self._curves(allocation), luck * spreads)

    def _plan(
        self, budgets: Array, merits: Array, budget: float | None = None, target: float | None = None
    ) -> Plan:
        names, feasible = self._choices.names, np.isfinite(budgets)
        merits = np.where(feasible, merits, -np.inf)
        winners = merits[1:].argmax(axis=1)[feasible[1:].any(axis=1)]
        chances = np.bincount(winners, minlength=len(names)) / (len(merits) - 1)
        allocation = self._choices.spend(np.where(feasible, budgets, self._choices.most))
        best, *others = (
            self._option(allocation, choice, budgets[:, choice], float(chances[choice]))
            for choice in np.argsort(-merits[0], kind="stable").tolist()
            if feasible[0, choice]
        )
        self._forecaster.check(best.at)
        return Plan(
            law=self._law.name,
            outcome=self._law.outcome,
            budget=budget,
            target=target,
            best=best,
            others=tuple(others),
            left_out=tuple(name for name, kept in zip(names, feasible[0], strict=True) if not kept),
            warnings=(*self._choices.warnings, *self._cautions(best)),
        )

    def _option(self, allocation: Allocation, choice: int, budgets: Array, chance: float) -> Option:
        progress, at = self._law.progress, _first(allocation, choice)
        varied = {role: values[:, choice] for role, values in allocation.items() if values.ndim == 2}
        varied[progress] = np.where(np.isinf(budgets), np.inf, varied[progress])
        if self._is_priced:
            varied["flops"] = budgets
        intervals = {role: tuple(interval(draws).tolist()) for role, draws in varied.items()}
        forecast = self._forecaster.forecast(at)
        steps, seconds = self._amount("step", at), self._amount("seconds", at)
        return Option(
            name=self._choices.names[choice],
            at=at,
            value=forecast.value,
            interval=forecast.interval,
            flops=float(budgets[0]) if self._is_priced else None,
            steps=None if steps is None else max(round(steps), 1),
            hours=None if seconds is None else seconds / 3600,
            reuse=self._reuse(at),
            chance=chance,
            intervals={role: ends for role, ends in intervals.items() if ends[0] < ends[1]},
            extrapolation=forecast.extrapolation,
        )

    def _amount(self, role: str, at: Inputs) -> float | None:
        each = rate(self._law, self._points, role, at.get("params"))
        return None if each is None else each * at[self._law.progress]

    def _reuse(self, at: Inputs) -> float | None:
        if "unique_tokens" in at:
            return at[self._law.progress] / at["unique_tokens"]
        examples = None if self._points.counts(self._law.progress, "tokens") else at.get("data")
        drawn = self._amount("prompts", at) or self._amount("samples", at) or examples
        problems = self._constraints.problems or problems_available(self._points)
        return drawn / problems if drawn and problems and self._is_priced else None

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


def _first(allocation: Allocation, choice: int) -> Inputs:
    """One choice's inputs under the best fit."""
    return {role: float(np.atleast_2d(values)[0, choice]) for role, values in allocation.items()}
