"""Plans the best use of a budget, or the cheapest way to a target, with each option's chance to be best."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from posttrain.core.errors import UserError
from posttrain.core.statistics import Interval
from posttrain.core.text import some_of, text_table
from posttrain.scaling.fitting import SIZES_TO_EXTRAPOLATE
from posttrain.scaling.forecasting import Forecaster, Inputs, rate
from posttrain.scaling.points import Array, Points, distinct, members
from posttrain.scaling.quantities import short, shown, span
from posttrain.scaling.solver import Curves, interval

FLOPS_PER_PARAMETER_TOKEN = 6
ASSUMED_TOKENS_PER_SAMPLE = 1000
SAFE_REUSE = 25
_HORIZON = 1e6
"""A target that needs this many times the longest measured run is out of reach."""
_RUNGS = 80
_GRID, _ZOOMS = 7, 12
_OPTIONS_SHOWN = 10

Allocation = dict[str, Array]
"""The law's inputs by role. Each broadcasts to (curves, choices)."""


@dataclass(frozen=True)
class Option:
    name: str
    at: dict[str, float]
    value: float
    interval: Interval
    flops: float | None
    """None if the runs count only steps."""
    steps: int | None
    hours: float | None
    """The time at the pace of the fitted runs, or None if they are not posttrain's own."""
    reuse: float | None
    """How often each problem would be used."""
    chance: float
    """The share of the bootstrap draws in which this option is the best."""
    intervals: dict[str, Interval]
    """An interval for each of `at` and `flops` that the plan chose. An end out of reach is infinite."""
    extrapolation: dict[str, float]


@dataclass(frozen=True)
class Plan:
    law: str
    outcome: str
    budget: float | None
    target: float | None
    best: Option
    others: tuple[Option, ...]
    """Best first."""
    left_out: tuple[str, ...]
    """The models that cannot reach the target, or on which the budget buys less than was ever measured."""
    warnings: tuple[str, ...]

    def __str__(self) -> str:
        best = self.best
        goal = (
            f"Best for {self.budget:.3g} FLOPs"
            if self.target is None
            else f"Cheapest way to a {self.outcome} of {shown(self.target)}"
        )
        chosen = best.at | ({"flops": best.flops} if best.flops else {})
        rows = [
            [role, shown(value), self._interval(role), self._beyond(role)] for role, value in chosen.items()
        ]
        rows += [[name, cell, "", ""] for name, cell in _practical(best).items() if cell]
        rows.append([self.outcome, shown(best.value), span(*best.interval), ""])
        sections = [
            f"{goal}: {best.name}".removesuffix(": "),
            text_table([["", "Plan", "90% interval", ""], *rows]),
        ]
        if self.others:
            options = [best, *self.others][:_OPTIONS_SHOWN]
            heading = ["Model", "Chance best", self.outcome, "90% interval", "flops", *_practical(best)]
            sections.append(text_table([heading, *map(_row, options)]))
        if (hidden := len(self.others) + 1 - _OPTIONS_SHOWN) > 0:
            sections.append(f"--json lists {hidden} more.")
        if self.left_out:
            cause = "Too dear for this budget" if self.target is None else "Out of reach for"
            sections.append(f"{cause}: {some_of(self.left_out, ', ')}.")
        return "\n\n".join(sections)

    def _interval(self, role: str) -> str:
        return span(*self.best.intervals[role]) if role in self.best.intervals else ""

    def _beyond(self, role: str) -> str:
        factor = self.best.extrapolation.get(role, 1)
        return "" if factor == 1 else f"{factor:.3g}× the {'most' if factor > 1 else 'least'} measured"


def _practical(option: Option) -> dict[str, str]:
    return {
        "steps": f"{option.steps:,}" if option.steps else "",
        "hours": shown(option.hours) if option.hours else "",
        "reuse": f"{option.reuse:,.1f}×" if option.reuse else "",
    }


def _row(option: Option) -> list[str]:
    figures = [f"{option.chance:.0%}", shown(option.value), span(*option.interval), f"{option.flops:.3g}"]
    return [option.name, *figures, *_practical(option).values()]


@dataclass(frozen=True)
class Constraints:
    model: Inputs = field(default_factory=dict)
    """As much of one model's setup as the user gave."""
    models: Points | None = None
    pretrained: bool = False
    tokens_per_sample: float | None = None
    problems: float | None = None
    unique_tokens: float | None = None


@dataclass(frozen=True)
class Choices:
    names: list[str]
    spend: Callable[[Array], Allocation]
    """Turns budgets of shape (curves, choices) into the training that they buy."""
    least: Array
    """The smallest budget at which the fit can be trusted, for each choice."""
    most: Array
    warnings: tuple[str, ...] = ()


class Planner:
    """Ranks the choices under each curve of a fit. Budgets and merits have shape (curves, choices)."""

    def __init__(self, forecaster: Forecaster, constraints: Constraints) -> None:
        self._forecaster, self._constraints, self._curves = forecaster, constraints, forecaster.curves
        self._law, self._points = self._curves.law, self._curves.points
        if not {"params", "flops"} & set(self._law.inputs):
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


def least_budget(budgets: Array, margins: Array) -> Array:
    """Interpolates the budget at which each margin first reaches 0, or gives infinity if it never does. Both
    arguments have shape (rungs, curves, choices), with budgets rising along the rungs."""
    enough = margins >= 0
    after = enough.argmax(axis=0, keepdims=True)
    logs, (under, over) = (
        np.take_along_axis(values, np.vstack([np.maximum(after - 1, 0), after]), axis=0)
        for values in (np.log(budgets), margins)
    )
    share = np.divide(over, over - under, out=np.zeros_like(over), where=over > under)
    return np.where(enough.any(axis=0), np.exp(logs[1] - share * (logs[1] - logs[0])), np.inf)


def problems_available(points: Points) -> float | None:
    """The size of the training set, which shows once every run has been through it."""
    known = points.having("prompts").having("unique_prompts")
    if not len(known):
        return None
    repeated = known["unique_prompts"][known["unique_prompts"] < 0.95 * known["prompts"]]
    if len(repeated) and repeated.max() == known["unique_prompts"].max():
        return float(repeated.max())
    return None


def choices(forecaster: Forecaster, wanted: Constraints) -> Choices:
    """Offers any size if the model is yet to be pre-trained, and otherwise the models that exist."""
    law, points = forecaster.curves.law, forecaster.curves.points
    supply = {"unique_tokens": np.array([wanted.unique_tokens])} if wanted.unique_tokens else {}
    is_pretraining = "tokens" in law.inputs or "pretrain_tokens" in law.inputs
    if not is_pretraining or wanted.pretrained or wanted.models or wanted.model:
        return _among_models(forecaster, wanted, supply)
    fewest = min(len(distinct(points[role])) for role in law.setup)
    if fewest < SIZES_TO_EXTRAPOLATE or forecaster.models_lacking:
        warning = "The models are too few to size a new one, so the plan chooses among them."
        return replace(_among_models(forecaster, wanted, supply), warnings=(warning,))
    costs = FLOPS_PER_PARAMETER_TOKEN * points["params"] * sum(points[role] for role in law.inputs[1:])
    least, most = costs.min(keepdims=True) / 1000, costs.max(keepdims=True) * _HORIZON
    return Choices([""], FreeSplit(forecaster.curves, supply), least, most)


def _among_models(forecaster: Forecaster, wanted: Constraints, supply: Allocation) -> Choices:
    law, points = forecaster.curves.law, forecaster.curves.points
    names, setups = _models(forecaster, wanted)
    columns = {role: np.array([setup[role] for setup in setups]) for role in law.setup}
    costs, warnings = _unit_costs(forecaster, columns.get("params", np.ones(1)), wanted.tokens_per_sample)
    shortest = [(forecaster.matching(setup) or points)[law.progress].min() for setup in setups]
    columns |= {role: values.repeat(len(setups)) for role, values in supply.items()}
    least, most = costs * shortest * (1 - 1e-9), costs * points[law.progress].max() * _HORIZON
    # Pre-training is paid for, so the whole budget goes to the run.
    return Choices(names, lambda budget: columns | {law.progress: budget / costs}, least, most, warnings)


def _models(forecaster: Forecaster, wanted: Constraints) -> tuple[list[str], list[Inputs]]:
    law, listed = forecaster.curves.law, wanted.models
    models = listed or forecaster.matching(wanted.model)
    if not len(models):
        new = forecaster.inputs(wanted.model | {law.progress: 1})
        return [short(new["params"])], [{role: new[role] for role in law.setup}]
    firsts = [rows[0] for rows in members(models.labels(law.setup, *([models.run] if listed else [])))]
    setups = [{role: float(models[role][first]) for role in law.setup} for first in firsts]
    names = models.run[firsts].tolist()
    if not all(names) or len(set(names)) < len(names) or (not listed and len(law.setup) < 2):
        names = [" ".join(map(shown, setup.values())) for setup in setups]
    return names, setups


def _unit_costs(forecaster: Forecaster, sizes: Array, tokens: float | None) -> tuple[Array, tuple[str, ...]]:
    """The FLOPs in one unit of progress for each size, and whatever had to be assumed."""
    law, points = forecaster.curves.law, forecaster.curves.points
    if law.progress == "flops" or points.counts(law.progress, "step"):
        return np.ones_like(sizes), ()
    per_token = FLOPS_PER_PARAMETER_TOKEN * sizes
    if law.counts_tokens or points.counts(law.progress, "tokens"):
        return per_token, ()
    if tokens:
        return per_token * tokens, ()
    if len(points.having("flops")):
        return np.array([rate(law, points, "flops", size) for size in sizes]), ()
    tokens = ASSUMED_TOKENS_PER_SAMPLE
    assumed = f"Costs assume {tokens:,} tokens a sample. Give yours with --tokens-per-sample."
    return per_token * tokens, (assumed,)


@dataclass(frozen=True)
class FreeSplit:
    """The size and the tokens that do best under 6 · params · tokens = budget, for each curve."""

    curves: Curves
    supply: Allocation
    """`unique_tokens`, if they are limited."""

    def __call__(self, budget: Array) -> Allocation:
        """Searches a grid that narrows about its best point. Its axes are logs: of the size, and where there
        is pre-training, of its ratio to fine-tuning."""
        law, sizes = self.curves.law, self.curves.points.sizes
        ranges = np.log([(sizes[0] / 1e3, sizes[-1] * 1e5), (1e-4, 1e8)][: len(law.setup)])
        offsets = np.array(list(itertools.product(np.linspace(-1, 1, _GRID), repeat=len(ranges)))).T[:, None]
        low, high = ranges.T[..., None, None]
        centre, radius = (low + high) / 2 + np.zeros((len(self.curves), 1)), (high - low) / 2
        for _ in range(_ZOOMS):
            grid = np.clip(centre + radius * offsets, low, high)
            best = np.argmax(law.better * self.curves(self._spend(budget, *np.exp(grid))), axis=1)
            centre, radius = np.take_along_axis(grid, best[None, :, None], axis=2), radius / 2
        return self._spend(budget, *np.exp(centre))

    def _spend(self, budget: Array, params: Array, ratio: Array | None = None) -> Allocation:
        tokens = budget / (FLOPS_PER_PARAMETER_TOKEN * params)
        spent = self.supply | {"params": params}
        if ratio is None:
            return spent | {self.curves.law.progress: tokens}
        return spent | {"pretrain_tokens": tokens * ratio / (1 + ratio), "sft_tokens": tokens / (1 + ratio)}
