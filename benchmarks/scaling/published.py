"""Fits to published runs. docs/scaling.md names the source of each table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import posttrain
from benchmarks.markdown import table
from posttrain.scaling.fitting import fit_law, largest_size, late_steps, naive_forecast
from posttrain.scaling.forecasting import Forecaster
from posttrain.scaling.laws import Law
from posttrain.scaling.measurements import Query, read_measurements
from posttrain.scaling.outlook import Curve, read_curve
from posttrain.scaling.points import Array, Points, members
from posttrain.scaling.quantities import short
from posttrain.scaling.sources import SourceTable

RL, OVERTRAINING = "rl_qwen25_base.csv", "overtraining_104_models.csv"
TASKS = ("flan", "gigaword", "wmt19")
BENCHMARKS = ("arc_easy", "hellaswag", "lambada_openai", "piqa", "bigbench_qa_wikidata")
SEEN = 0.4

Split = tuple[Law, Points, Array]


def rl_constants(data: Path) -> str:
    rows = []
    for name, where, k_max, n0 in (
        ("All steps", (), 0.13996, 13.00),
        ("Sizes to 32B", "params<=32B", 0.1631, 16.95),
        ("First 25 steps", "step<=25", 0.1348, 11.52),
    ):
        fitted = posttrain.fit(source=data / RL, law="rl-data", where=where).parameters
        rows.append(
            {
                "Fit": name,
                "`k_max`": f"{fitted['k_max'].value:.5f}",
                "Published": f"{k_max}",
                "`n0`": f"{fitted['n0'].value / 1e9:.2f}B",
                "Published `n0`": f"{n0:.2f}B",
            }
        )
    return table(rows)


def forecast_72b(data: Path) -> str:
    ((law, points),) = _read(data / RL, "rl-data")
    largest = largest_size(law, points)
    forecaster, rows = Forecaster.of(fit_law(law, points.where(~largest))), []
    last_ten = points.where(largest & (points["step"] > points["step"][largest].max() - 10))
    at = {"params": 72e9, "samples": last_ten["samples"].mean()}
    pilot = points.where(largest & (points["step"] <= 10))
    for name, each in (("Smaller sizes", forecaster), ("And a 10-step pilot", forecaster.with_pilot(pilot))):
        forecast = each.forecast(at)
        rows.append(
            {
                "72B's last ten steps, from": name,
                "Forecast": f"{forecast.value:.3f}",
                "90% interval": "{:.3f} to {:.3f}".format(*forecast.interval),
                "Measured": f"{last_ten['loss'].mean():.3f}",
            }
        )
    return table(rows)


def backtests(data: Path) -> str:
    """Each is a whole fit, own back-tests included, that never saw the points it is judged on."""
    rows = []
    for name, law_name, path, flags in (
        ("Qwen2.5 RL", "rl-data", data / RL, {}),
        *(
            ("Over-training", law, data / OVERTRAINING, {"group": "dataset"})
            for law in ("chinchilla", "overtraining")
        ),
        *((task, "fine-tuning", data / f"finetuning_{task}.csv", {"group": "family"}) for task in TASKS),
    ):
        groups = list(_read(path, law_name, **flags))
        choices = {"Late steps": late_steps, "Largest size": largest_size}
        if path.name == OVERTRAINING:
            choices = {"1.4B and 6.9B": lambda law, points: points["params"] > 1e9}
        for held_out, choose in choices.items():
            splits = [(law, points, choose(law, points)) for law, points in groups]
            splits = [split for split in splits if split[2].any()]
            rows.append({"Table": name, "Law": f"`{law_name}`", "Held out": held_out} | _judge(splits))
    return table(rows)


def late_steps_of_runs(data: Path, runs: Sequence[Path]) -> str:
    """Forecasts the last 60% of each curve from its first 40%, as `forecast` does for a fit and for a run."""
    ((law, points),) = _read(data / RL, "rl-data")
    curves = [points.where(rows) for rows in members(points.size_index)]
    is_seen = points["step"] <= SEEN * np.array([each["step"].max() for each in curves])[points.size_index]
    forecaster, of_fit = Forecaster.of(fit_law(law, points.where(is_seen))), []
    for curve in curves:
        seen = curve["step"] <= SEEN * curve["step"].max()
        for params, samples, truth in zip(
            *(curve[role][~seen] for role in (*law.inputs, "loss")), strict=True
        ):
            forecast = forecaster.forecast({"params": params, "samples": samples})
            of_fit.append((truth, forecast.value, curve["loss"][seen][-1], *forecast.interval))
    table_of = SourceTable(RL, [])
    sets = {
        "Qwen2.5, each size as a run": [Curve(table_of, "", -1, c["step"], c["loss"], (0, 1)) for c in curves]
    }
    if runs:
        sets["The runs that were given"] = [read_curve(str(each), {}) for each in runs]
    rows = {"Qwen2.5, from one `rl-data` fit": of_fit}
    rows |= {name: [row for each in curves for row in _extended(each)] for name, curves in sets.items()}
    return table([{"Curves": name} | _absolute_errors(each) for name, each in rows.items()])


def _extended(curve: Curve) -> Iterator[tuple[float, ...]]:
    seen = curve.steps <= SEEN * curve.steps[-1]
    early = replace(curve, steps=curve.steps[seen], values=curve.values[seen])
    for step, truth in zip(curve.steps[~seen], curve.values[~seen], strict=True):
        outlook = early.outlook({"step": step})
        yield truth, outlook.value, early.values[-1], *outlook.interval


def _absolute_errors(rows: Sequence[tuple[float, ...]]) -> dict[str, str]:
    truth, value, naive, low, high = np.transpose(rows)
    return {
        "Points": str(len(truth)),
        "Error": f"{np.abs(value - truth).mean():.4f}",
        "Naive": f"{np.abs(naive - truth).mean():.4f}",
        "Covered": f"{np.mean((low <= truth) & (truth <= high)):.0%}",
        "Half-width": f"{np.mean(high - low) / 2:.4f}",
    }


def loss_to_score(data: Path) -> str:
    rows = []
    for benchmark in BENCHMARKS:
        fit = posttrain.fit(source=data / OVERTRAINING, law="loss-to-score", column=f"score={benchmark}")
        late = fit.backtest.steps
        rows.append(
            {
                "Score": benchmark,
                "R²": f"{fit.r2:.3f}",
                "Held-out error": f"{late.error:.3f}",
                "Naive": f"{late.naive_error:.3f}",
            }
        )
    return table(rows)


def epoch_refit(path: Path) -> str:
    """Epoch AI's reading of Chinchilla's figure 4, less the five highest losses, as they fit it."""
    request = Query([str(path)], "chinchilla", ["tokens=Training FLOP"])
    read = read_measurements(request)
    points = read.points.where(read.points["loss"] < np.sort(read.points["loss"])[-5])
    points.columns["tokens"] = points["tokens"] / (6 * points["params"])
    fitted = fit_law(read.law, points).parameters
    published = {"E": 1.8172, "A": 477.8, "B": 2143.9, "alpha": 0.3473, "beta": 0.3672}
    return table(
        [
            {"Fit": "Ours"} | {f"`{name}`": f"{fitted[name].value:.5g}" for name in published},
            {"Fit": "Epoch AI's"} | {f"`{name}`": f"{value:.5g}" for name, value in published.items()},
        ]
    )


def _read(path: Path, law: str, group: str | None = None) -> Iterator[tuple[Law, Points]]:
    read = read_measurements(Query([str(path)], law, group=group))
    for name in np.unique(read.groups):
        yield read.law, read.points.where(read.groups == name)


def _judge(splits: list[Split]) -> dict[str, str]:
    rows, declined = [], 0
    for law, points, held in splits:
        seen, asked = points.where(~held), points.where(held)
        forecaster = Forecaster.of(fit_law(law, seen))
        for index, naive in enumerate(naive_forecast(law, seen, asked)[0]):
            at = {role: asked[role][index] for role in law.inputs}
            try:
                forecaster.check(at)
            except posttrain.UserError:
                declined += 1
                continue
            forecast = forecaster.forecast(at)
            rows.append((asked[law.outcome][index], forecast.value, naive, *forecast.interval))
    truth, value, naive, low, high = np.transpose(rows)
    return {
        "Points": short(len(truth)) + f" ({declined} declined)" * bool(declined),
        "Error": f"{np.mean(np.abs(value / truth - 1)):.1%}",
        "Naive": f"{np.mean(np.abs(naive / truth - 1)):.1%}",
        "Covered": f"{np.mean((low <= truth) & (truth <= high)):.0%}",
        "Half-width": f"{np.median((high - low) / 2 / truth):.1%}",
    }
