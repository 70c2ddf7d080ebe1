"""`posttrain plan`: how to spend a budget, or what a target would cost."""

import logging
import math

from posttrain.core.errors import UserError, located
from posttrain.core.settings import command
from posttrain.scaling import quantities
from posttrain.scaling.choices import Constraints
from posttrain.scaling.forecasting import Forecaster, parse_inputs
from posttrain.scaling.plan_result import Plan
from posttrain.scaling.planning import Planner
from posttrain.scaling.reading import Request, read_measurements
from posttrain.scaling.settings import PlanSettings
from posttrain.workflows.forecast import load_forecaster

logger = logging.getLogger(__name__)


@command(PlanSettings, positional="fit")
def plan(settings: PlanSettings) -> Plan:
    """Plan from a saved fit, for either a `budget` in FLOPs or a `target`."""
    forecaster = load_forecaster(settings)
    law, models = forecaster.curves.law, None
    at = parse_inputs(settings.at, [*law.setup, *["unique_tokens"] * law.counts_tokens])
    unique_tokens = at.pop("unique_tokens", None)
    if settings.models is not None:
        if not law.setup or at:
            raise UserError("--models needs a law that tells models apart, and no model given with --at.")
        request = Request(
            [settings.models],
            law.name,
            settings.column,
            settings.set,
            models_of=law,
            encoding=settings.encoding,
        )
        models = read_measurements(request).points
    constraints = Constraints(
        at, models, settings.pretrained, settings.tokens_per_sample, settings.problems, unique_tokens
    )
    planner = Planner(forecaster, constraints)
    if settings.budget is not None:
        with located(f"--budget {settings.budget!r}"):
            budget = quantities.positive(settings.budget)
        result = planner.for_budget(budget)
    else:
        result = planner.for_target(_target(settings.target or "", forecaster))
    for warning in result.warnings:
        logger.warning("%s", warning)
    return result


def _target(text: str, forecaster: Forecaster) -> float:
    """In the units of the fit, whether it was typed as a fraction or as a percentage."""
    low, high = forecaster.curves.points.limits
    with located(f"--target {text!r}"):
        target = quantities.parse(text, count=False)
        if math.isfinite(high):
            target = (target / 100 if target > 1.5 else target) * high
        if not low < target < high:
            raise UserError(f"give a number between {low:g} and {high:g}.")
    if forecaster.is_error_rate and ("%" in text or quantities.parse(text, count=False) > 1):
        logger.warning(
            f"--target {text} is taken as the loss, which is an accuracy of {1 - target:.1%}. "
            f"For an accuracy of {target:.1%}, give --target {1 - target:.4g}."
        )
    return target
