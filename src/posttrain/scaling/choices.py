"""What a plan may choose among, and what each choice costs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from posttrain.scaling.allocation import FLOPS_PER_PARAMETER_TOKEN, Allocation, FreeSplit, GivenModels
from posttrain.scaling.backtest import SIZES_TO_EXTRAPOLATE
from posttrain.scaling.forecasting import Forecaster, Inputs
from posttrain.scaling.points import Array, Points, distinct, members
from posttrain.scaling.quantities import short, shown
from posttrain.scaling.rates import rate

ASSUMED_TOKENS_PER_SAMPLE = 1000
_HORIZON = 1e6
"""A target that needs this many times the longest measured run is out of reach."""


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
    least: Array
    """The smallest budget that the fit speaks for, for each choice."""
    most: Array
    warnings: tuple[str, ...] = ()


def choices(forecaster: Forecaster, wanted: Constraints) -> Choices:
    """Any size, where the model is yet to be pre-trained. Otherwise, models that exist."""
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
    most = costs * points[law.progress].max() * _HORIZON
    return Choices(
        names, GivenModels(law.progress, columns, costs), costs * shortest * (1 - 1e-9), most, warnings
    )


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
    assumed = (
        f"Costs assume {ASSUMED_TOKENS_PER_SAMPLE:,} tokens a sample. Give yours with --tokens-per-sample."
    )
    return per_token * ASSUMED_TOKENS_PER_SAMPLE, (assumed,)
