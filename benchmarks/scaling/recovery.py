"""Fits to simulated runs, where the truth is known."""

import time
from pathlib import Path

import numpy as np

from benchmarks.markdown import table
from benchmarks.scaling import simulated
from benchmarks.scaling.simulated import World
from posttrain.scaling.fitting import fit_law
from posttrain.scaling.forecasting import Forecaster
from posttrain.scaling.laws import law_named
from posttrain.scaling.measurements import Query, read_measurements
from posttrain.scaling.planning import Constraints, Planner
from posttrain.scaling.points import Points
from posttrain.scaling.result import Fit

BASE_MODELS = "open_models_benchmarks.csv"


def fit_of(world: World, points: Points) -> Fit:
    return fit_law(law_named(world.law, points.columns), points)


def coverage(world: World, trials: int) -> dict[str, str]:
    """A row of the table. The forecast is of a new measurement, at twice the last run's length."""
    (role, along), truth = world.progress, np.array(list(world.truth.values()))
    at = world.setups[-1] | {role: along[-1] * (2 if along[-1] > along[0] else 0.8)}
    errors, covered, forecast_covered = [], [], []
    for seed in range(trials):
        fit = fit_of(world, world.points(seed))
        found = [fit.parameters[name] for name in world.truth]
        errors.append([each.value for each in found] / truth - 1)
        ends = np.array([each.interval for each in found], float).T
        covered.append((ends[0] <= truth) & ~(truth > ends[1]))
        low, high = Forecaster.of(fit).forecast(at).interval
        noise = np.random.default_rng([seed, 1]).normal(0, np.hypot(world.noise, world.offset))
        forecast_covered.append(low <= world.mean(at) + noise <= high)
    each = np.mean(covered, axis=0)
    return {
        "Law": f"`{world.law}`",
        "Runs × points": f"{len(world.setups)} × {len(along)}",
        "Resampled by": fit.resampled_by,
        "Median error": f"{np.median(np.abs(errors)):.1%}",
        "Covered": f"{each.mean():.1%}",
        "By parameter": f"{each.min():.1%} to {each.max():.1%}",
        "Forecast covered": f"{np.mean(forecast_covered):.1%}",
    }


def open_models(data: Path, trials: int) -> str:
    """Real base scores and sizes, simulated outcomes. Fit 30 models, then choose among the others."""
    columns = ["base_inference=MMLU", "base_reasoning=ARC-C"]
    law = law_named("mllm-open-model", ["base_inference", "base_reasoning"])
    models = read_measurements(Query([str(data / BASE_MODELS)], law.name, columns, models_of=law)).points
    setups = [{role: models[role][index] for role in law.setup} for index in range(len(models))]
    budget, results = 1e19, []
    for seed in range(trials):
        fitted = np.random.default_rng(seed).permutation(len(models)) < 30
        world = simulated.open_model([setup for setup, chosen in zip(setups, fitted, strict=True) if chosen])
        forecaster, others = Forecaster.of(fit_of(world, world.points(seed))), models.where(~fitted)
        plan = Planner(forecaster, Constraints(models=others)).for_budget(budget)
        options = [plan.best, *plan.others]
        truth = np.array([world.mean(option.at) for option in options])
        error = np.mean(np.abs([option.value for option in options] - truth))
        results.append((error, np.std(truth), truth.argmax() == 0, truth.max() - truth[0]))
    error, spread, right, regret = np.mean(results, axis=0)
    row = {
        "Simulated outcomes": f"{len(models)} base models, {trials} trials",
        "Error on unseen models": f"{error:.4f}",
        "Their spread": f"{spread:.3f}",
        "Best model chosen": f"{right:.0%}",
        "Score lost": f"{regret:.4f}",
    }
    return table([row])


def speed(repeats: int = 3) -> str:
    """Processor time for a whole fit: search, 200 resampled fits and both back-tests."""
    rows = []
    for models, checkpoints in ((60, 26), (60, 260), (600, 26)):
        world, seconds = simulated.known_data(models, checkpoints), []
        for seed in range(repeats):
            points, start = world.points(seed), time.process_time()
            fit_of(world, points)
            seconds.append(time.process_time() - start)
        rows.append({"Runs × points": f"{models} × {checkpoints}", "Seconds": f"{np.median(seconds):.1f}"})
    return table(rows)
