"""A section for each fitted law: its curves with their bands, and what it forecasts."""

from functools import partial

from matplotlib.axes import Axes

from posttrain.core.errors import UserError
from posttrain.core.statistics import CONFIDENCE
from posttrain.reporting.blocks import Block, Charts, Finding, Remarks, Section, Table
from posttrain.reporting.charts import LARGE, chart
from posttrain.scaling import plot
from posttrain.scaling.forecasting import Forecaster
from posttrain.scaling.quantities import shown, span
from posttrain.scaling.result import Fit


def section(name: str, fit: Fit) -> Section:
    forecaster = Forecaster.of(fit)
    parameters = [
        [symbol, shown(each.value), span(*each.interval) + ("" if each.identified else "\nnot identified")]
        for symbol, each in fit.parameters.items()
    ]
    backtests = [
        [held_out, f"{trial.error:.3g}", f"{trial.naive_error:.3g}"]
        for held_out, trial in (("Late steps", fit.backtest.steps), ("Largest size", fit.backtest.size))
        if trial
    ]
    caption = f"{fit.formula}. Bands are {CONFIDENCE:.0%} intervals."
    blocks: list[Block] = [
        Charts(
            [
                chart(
                    f"{fit.law}, on {fit.points:,} points: R² {fit.r2:.3f}",
                    caption,
                    partial(_draw, forecaster),
                    LARGE,
                )
            ],
            size="large",
        ),
        Table(["Held out in a back-test", "The law's error", "A naive forecast's"], backtests),
        Remarks(fit.findings),
        Remarks(fit.warnings, warning=True),
        Table(["Parameter", "Value", f"{CONFIDENCE:.0%} interval"], parameters),
    ]
    return Section(f"Forecast: {name}", _forecast(forecaster), blocks)


def _forecast(forecaster: Forecaster) -> Finding:
    """It declines where `posttrain forecast` would."""
    law, at = forecaster.curves.law, plot.end_of_best_curve(forecaster)
    try:
        forecaster.check(at)
    except UserError as refusal:
        return Finding(f"The {law.name} law cannot yet forecast beyond its data.", str(refusal))
    forecast = forecaster.forecast(at)
    where = ", ".join(f"{role} {shown(value)}" for role, value in at.items())
    return Finding(
        f"The {law.name} law forecasts a {law.outcome} of {shown(forecast.value)} at {where}.",
        f"The {CONFIDENCE:.0%} interval is {span(*forecast.interval)}. {forecast.reach}",
    )


def _draw(forecaster: Forecaster, axes: Axes) -> None:
    handles = plot.draw_panel(axes, forecaster)
    axes.figure.legend(handles=handles, loc="outside lower center", ncols=3, fontsize=8.5, columnspacing=1)
