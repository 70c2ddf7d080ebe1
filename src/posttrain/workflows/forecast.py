"""`posttrain forecast`: what a longer run or a larger model would reach."""

import logging

from posttrain.core.settings import command
from posttrain.scaling.fitting import misfits
from posttrain.scaling.forecasting import Forecast, Forecaster, parse_inputs
from posttrain.scaling.reading import Request, read_measurements
from posttrain.scaling.settings import ForecastSettings, PlanSettings
from posttrain.scaling.stored import read_fit

logger = logging.getLogger(__name__)


@command(ForecastSettings, positional="fit")
def forecast(settings: ForecastSettings) -> Forecast:
    """Forecast from a saved fit. Where its data cannot answer, a `UserError` says which run would."""
    forecaster = load_forecaster(settings)
    law = forecaster.curves.law
    roles = [*law.inputs, "step", *["unique_tokens"] * law.counts_tokens]
    at = forecaster.inputs(parse_inputs(settings.at, roles))
    forecaster.check(at)
    result = forecaster.forecast(at)
    if result.is_far:
        logger.warning("This is far from the data, and no back-test reaches as far. Treat it as a guess.")
    return result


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
    pilot = Request(settings.pilot, fit.law, settings.column, settings.set, encoding=settings.encoding)
    return forecaster.with_pilot(read_measurements(pilot).points)
