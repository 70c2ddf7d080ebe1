"""`posttrain fit`: a scaling law from runs, with intervals and a back-test."""

import logging
from dataclasses import replace
from pathlib import Path

from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.core.paths import expanded
from posttrain.core.settings import command
from posttrain.scaling.fitting import fit_law
from posttrain.scaling.points import Points
from posttrain.scaling.reading import Measurements, Request, read_measurements
from posttrain.scaling.result import FORMAT, Fit, GroupedFit
from posttrain.scaling.settings import FitSettings
from posttrain.scaling.stored import write_fit

logger = logging.getLogger(__name__)


@command(FitSettings, positional="source")
def fit(settings: FitSettings) -> Fit | GroupedFit:
    """Fit a law. With `group`, the result holds a fit for each value of that column."""
    request = Request(
        settings.source, settings.law, settings.column, settings.set, settings.where, settings.group
    )
    data = read_measurements(request)
    out, plot = (_destination(name, settings.source) for name in (settings.out, settings.plot))
    result = _fit_groups(data, settings.group) if settings.group else _fit(data, data.points)
    if out:
        write_fit(result, out)
    if plot:
        from posttrain.scaling.plot import save_plot  # matplotlib takes longer to load than most fits to run

        save_plot(result.groups if isinstance(result, GroupedFit) else {result.law: result}, plot)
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


def _destination(name: str | None, sources: tuple[str, ...]) -> Path | None:
    """Checked before the fit, so that a wrong path costs no wait."""
    if name is None:
        return None
    path, *inputs = (expanded(each) for each in (name, *sources))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create the folder of {path}: {error.strerror}.") from None
    if path.is_dir() or path.resolve() in map(Path.resolve, inputs):
        raise UserError(f"{path} is a folder or one of the sources. Name another file to write.")
    return path
