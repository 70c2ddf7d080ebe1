"""`posttrain fit`, `forecast` and `plan`: fit a scaling law to runs, and then put questions to the fit."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

from posttrain.config.base import command, flag
from posttrain.core import progress
from posttrain.core.errors import UserError, located
from posttrain.core.files import destination, expanded, start_of
from posttrain.scaling import quantities
from posttrain.scaling.fitting import fit_law, misfits
from posttrain.scaling.forecasting import Forecast, Forecaster, parse_inputs
from posttrain.scaling.laws import CURVE_LAWS
from posttrain.scaling.measurements import Measurements, Query, read_measurements
from posttrain.scaling.outlook import read_curve
from posttrain.scaling.planning import Constraints, Plan, Planner
from posttrain.scaling.points import Points
from posttrain.scaling.result import FORMAT, Fit, GroupedFit, is_fit, read_fit, write_fit
from posttrain.scaling.settings import FitSettings, ForecastSettings, PlanSettings, SourceSettings
from posttrain.tables import parse_roles
from posttrain.tables.source import table_suffix

logger = logging.getLogger(__name__)


@command(FitSettings, positional="source")
def fit(settings: FitSettings) -> Fit | GroupedFit:
    """Fit a law. With `group`, the result holds a fit for each value of that column."""
    out = None
    if settings.out:
        out = destination("--out", settings.out, "a fit", is_fit, [*settings.source, settings.plot])
    if settings.plot:
        from posttrain.scaling import plot  # matplotlib takes longer to load than most fits to run

        picture = destination("--plot", settings.plot, "a plot of a fit", plot.is_plot, settings.source)
    query = _query(settings, settings.source, settings.law)
    data = read_measurements(replace(query, where=settings.where, group=settings.group))
    result = _fit_groups(data, settings.group) if settings.group else _fit(data, data.points)
    if out:
        write_fit(result, out)
    if settings.plot:
        plot.save_plot(result.groups if isinstance(result, GroupedFit) else {result.law: result}, picture)
    return result


def _query(settings: SourceSettings, sources: Sequence[str], law: str) -> Query:
    return Query(sources, law, settings.column, settings.set, encoding=settings.encoding)


def _fit(data: Measurements, points: Points, prefix: str = "") -> Fit:
    result = replace(fit_law(data.law, points), columns=data.origins, rejected=data.rejected)
    for warning in result.warnings:
        logger.warning("%s%s", prefix, warning)
    return result


def _fit_groups(data: Measurements, column: str) -> GroupedFit:
    fits, unfitted = {}, {}
    labels = dict.fromkeys(data.groups.tolist())
    with progress.task("Fitting", total=len(labels)) as task:
        for label in labels:
            name = label or "(blank)"
            try:
                fits[name] = _fit(data, data.points.where(data.groups == label), f"{name}: ")
            except UserError as error:
                unfitted[name] = str(error)
            task.advance()
    if not fits:
        raise UserError(f"No value of {column} has a fit. {name}: {unfitted[name]}")
    for name, reason in unfitted.items():
        logger.warning("%s: %s", name, reason)
    return GroupedFit(FORMAT, data.law.name, column, fits, unfitted)


@command(ForecastSettings, positional="fit")
def forecast(settings: ForecastSettings) -> Forecast:
    """Forecast from a run or a saved fit. Where the data cannot answer, a `UserError` says what would."""
    result = _of_fit(settings) if _is_a_fit(settings.fit) else _of_run(settings)
    if result.is_far:
        logger.warning("This is far from the data, and no back-test reaches as far. Treat it as a guess.")
    return result


def _is_a_fit(name: str) -> bool:
    """Any JSON file but a trainer's log is taken for one, so that a damaged fit is called what it is."""
    path = expanded(name)
    if path.is_dir() or not path.exists():
        return not path.exists()
    if table_suffix(path) == ".json":
        return is_fit(path) or b'"log_history"' not in start_of(path, 1 << 16)
    return is_fit(path)


def _of_fit(settings: ForecastSettings) -> Forecast:
    forecaster = load_forecaster(settings)
    law = forecaster.curves.law
    at = forecaster.inputs(parse_inputs(settings.at, law, [*law.inputs, "step"]))
    forecaster.check(at)
    return forecaster.forecast(at)


def _of_run(settings: ForecastSettings) -> Forecast:
    if unused := [flag(name) for name in ("pilot", "set") if getattr(settings, name)]:
        raise UserError(f"{unused[0]} is for a fit, and {settings.fit} is none. Use `posttrain fit` first.")
    if len(at := parse_inputs(settings.at, CURVE_LAWS[0], ["step", "hours"])) > 1:
        raise UserError("Give --at step=N or --at hours=H, and not both.")
    chosen = parse_roles(settings.column, ["step", "score", "loss"])
    return read_curve(settings.fit, chosen, settings.encoding, settings.group).outlook(at)


def load_forecaster(settings: ForecastSettings | PlanSettings) -> Forecaster:
    fit = read_fit(settings.fit, settings.group)
    forecaster = Forecaster.of(fit)
    law, points = forecaster.curves.law, forecaster.curves.points
    for doubt in (*misfits(law, points, fit.r2), *fit.backtest.defeats()):
        logger.warning("%s", doubt)
    if points.counts(law.progress, "step"):
        logger.warning("In this fit, steps stand in for %s.", law.progress)
    if not settings.pilot:
        return forecaster
    return forecaster.with_pilot(read_measurements(_query(settings, settings.pilot, fit.law)).points)


@command(PlanSettings, positional="fit")
def plan(settings: PlanSettings) -> Plan:
    """Plan from a saved fit, for either a `budget` in FLOPs or a `target`."""
    forecaster = load_forecaster(settings)
    law, models = forecaster.curves.law, None
    at = parse_inputs(settings.at, law, law.setup)
    unique_tokens = at.pop("unique_tokens", None)
    if settings.models is not None:
        if not law.setup or at:
            raise UserError("--models needs a law that tells models apart, and no model given with --at.")
        query = _query(settings, [settings.models], law.name)
        models = read_measurements(replace(query, models_of=law)).points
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
    """Reads `--target` into the units of the fit, whether it was typed as a fraction or as a percentage."""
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
