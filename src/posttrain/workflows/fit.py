"""`posttrain fit`: a scaling law from runs, with intervals and a back-test."""

import logging
from dataclasses import replace

from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.core.outputs import destination
from posttrain.core.settings import command
from posttrain.scaling.fitting import fit_law
from posttrain.scaling.points import Points
from posttrain.scaling.reading import Measurements, Request, read_measurements
from posttrain.scaling.result import FORMAT, Fit, GroupedFit
from posttrain.scaling.settings import FitSettings
from posttrain.scaling.stored import is_fit, write_fit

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
    data = read_measurements(
        Request(
            settings.source,
            settings.law,
            settings.column,
            settings.set,
            settings.where,
            settings.group,
            encoding=settings.encoding,
        )
    )
    result = _fit_groups(data, settings.group) if settings.group else _fit(data, data.points)
    if out:
        write_fit(result, out)
    if settings.plot:
        plot.save_plot(result.groups if isinstance(result, GroupedFit) else {result.law: result}, picture)
    return result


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
