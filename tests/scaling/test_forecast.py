import json

import numpy as np
import pytest

import posttrain
from benchmarks.scaling.simulated import WORLDS
from posttrain import UserError


def width(forecast):
    return forecast.interval[1] - forecast.interval[0]


def test_one_run_forecasts_its_own_later_steps(rl_fit, rl_loss):
    forecast = posttrain.forecast(fit=rl_fit(sizes=(2e9,)), at="step=60")
    assert forecast.at == {"params": 2e9, "samples": pytest.approx(60 * 256)}
    assert forecast.interval[0] < rl_loss(2e9, 60 * 256) < forecast.interval[1]
    assert width(forecast) < 0.05
    assert "3× the most samples measured" in str(forecast)


def test_the_interval_opens_with_distance_and_exceeds_that_of_the_parameters(rl_fit, caplog):
    forecasts = [
        posttrain.forecast(fit=rl_fit(), at=["params=4B", f"step={step}"]) for step in (10, 40, 4000)
    ]
    assert width(forecasts[0]) < width(forecasts[1]) < width(forecasts[2])
    assert all(width(each) > np.ptp(each.parameter_interval) for each in forecasts)
    assert caplog.text.count("far from the data") == 1


def test_the_interval_includes_the_error_of_the_back_test(saved_fit, rl_rows, rl_loss, caplog):
    plateau = [row | {"loss": max(row["loss"], rl_loss(2e9, 2560))} for row in rl_rows(sizes=(2e9,))]
    forecast = posttrain.forecast(fit=saved_fit(plateau, "rl-data"), at="step=40")
    assert forecast.value < forecast.parameter_interval[1] < rl_loss(2e9, 2560) < forecast.interval[1]
    assert "a naive forecast beat the law" in caplog.text


def test_a_new_size_follows_the_trend_of_the_others(rl_fit, rl_loss):
    forecast = posttrain.forecast(fit=rl_fit(), at=["params=16B", "samples=5120"])
    assert forecast.value == pytest.approx(rl_loss(16e9, 5120), rel=0.02)
    assert forecast.extrapolation == {"params": 2, "samples": 1}


def test_a_pilot_pins_the_intercept_of_a_new_size(rl_fit, rl_rows, rl_loss, write_table, tmp_path):
    off_the_trend = [row | {"loss": 0.8 * row["loss"]} for row in rl_rows(sizes=(16e9,), steps=4)]
    pilot = write_table(tmp_path / "pilot.csv", off_the_trend)
    forecast = posttrain.forecast(fit=rl_fit(), at=["params=16B", "samples=5120"], pilot=pilot)
    assert forecast.value == pytest.approx(0.8 * rl_loss(16e9, 5120), rel=0.02)
    with pytest.raises(UserError, match="add the pilot to the sources"):
        posttrain.forecast(fit=rl_fit(sizes=(2e9,)), at=["params=16B", "samples=5120"], pilot=pilot)


def test_one_size_gives_no_forecast_for_another_but_knows_its_own_by_a_round_name(rl_fit):
    fit = rl_fit(sizes=(2.02e9,))
    with pytest.raises(UserError, match=r"hold only params 2\.02B\. Make a short pilot run at 7B"):
        posttrain.forecast(fit=fit, at=["params=7B", "step=10"])
    assert posttrain.forecast(fit=fit, at=["params=2B", "step=10"]).extrapolation["params"] == 1


def test_noise_and_too_few_points_give_no_forecast(saved_fit, rl_fit, rl_rows):
    random = np.random.default_rng(0)
    noise = [row | {"loss": random.normal(0.5, 0.05)} for row in rl_rows(sizes=(2e9,))]
    with pytest.raises(UserError, match=r"lost in the noise.*Run on to samples 15\.4K"):
        posttrain.forecast(fit=saved_fit(noise, "rl-data"), at="step=100")
    with pytest.raises(UserError, match="3 points are too few"):
        posttrain.forecast(fit=rl_fit(sizes=(2e9,), steps=3), at="step=100")


def test_inputs_that_always_moved_together_are_not_told_apart(saved_fit):
    rows = [{"params": n, "tokens": 20 * n, "loss": 2 + 400 / n**0.3} for n in np.geomspace(1e7, 1e9, 12)]
    fit = saved_fit(rows, "overtraining")
    along = posttrain.forecast(fit=fit, at=["params=4B", "tokens=80B"])
    assert along.value == pytest.approx(2 + 400 / 4e9**0.3, rel=1e-3)
    with pytest.raises(UserError, match="Add a run that changes tokens and keeps params"):
        posttrain.forecast(fit=fit, at=["params=1B", "tokens=1T"])


def test_three_models_cannot_part_size_from_pre_training(saved_fit):
    world = WORLDS["mllm-known-data"]
    runs = [setup | {"sft_tokens": 10.0**power} for setup in world.setups[0:12:4] for power in range(6, 11)]
    rows = [run | {"pretrain_tokens": 10.0 ** (10 + (index // 5 * 2) % 3)} for index, run in enumerate(runs)]
    fit = saved_fit([row | {"score": world.mean(row)} for row in rows], world.law)
    with pytest.raises(UserError, match="Run this one, or 2 more"):
        posttrain.forecast(fit=fit, at=["params=100M", "pretrain_tokens=50B", "sft_tokens=1B"])
    assert "chooses among them" in posttrain.plan(fit=fit, budget=1e18).warnings[0]


def test_a_score_follows_from_a_loss_when_the_lowest_losses_are_the_largest_models(saved_fit):
    world, random = WORLDS["loss-to-score"], np.random.default_rng(0)
    rows = [
        {
            "params": 1e10 / loss**4,
            "loss": loss,
            "score": world.mean({"loss": loss}) + random.normal(0, 0.003),
        }
        for loss in np.geomspace(1.2, 4, 24)
    ]
    forecast = posttrain.forecast(fit=saved_fit(rows, world.law), at="loss=1.1")
    assert forecast.interval[0] < world.mean({"loss": 1.1}) < forecast.interval[1]
    assert width(forecast) < 0.1


@pytest.mark.parametrize(
    ("at", "message"),
    [
        (["samples=1e4"], "also needs --at params=VALUE"),
        (["params=1B", "tokens=5"], "It takes params, samples, step"),
        (["params=1B", "samples=0"], "above 0"),
        (["params=1B", "params=2B"], "given twice"),
    ],
)
def test_faults_in_what_is_asked(rl_fit, at, message):
    with pytest.raises(UserError, match=message):
        posttrain.forecast(fit=rl_fit(), at=at)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda fit: fit.update(format=2), "newer posttrain"),
        (lambda fit: fit.clear(), "not a fit"),
        (lambda fit: fit.update(law="chinchilla"), "damaged"),
        (lambda fit: fit["state"]["draws"].pop("n0"), "damaged"),
        (lambda fit: fit["state"]["columns"]["step"].pop(), "damaged"),
    ],
)
def test_a_saved_fit_is_checked(rl_fit, tmp_path, damage, message):
    damage(fit := json.loads(rl_fit().read_text()))
    (tmp_path / "fit.json").write_text(json.dumps(fit))
    with pytest.raises(UserError, match=message):
        posttrain.forecast(fit=tmp_path / "fit.json", at=["params=1B", "step=5"])


def test_inputs_go_by_their_usual_names_and_an_error_rate_is_also_given_as_accuracy(rl_fit, rl_loss):
    forecast = posttrain.forecast(rl_fit(), at=["size=4B", "steps=30"])
    assert forecast.at == pytest.approx({"params": 4e9, "samples": 256 * 30})
    assert forecast.accuracy == pytest.approx(1 - rl_loss(4e9, 256 * 30), abs=0.005)
    assert f"As accuracy: {forecast.accuracy:.1%}" in str(forecast)


def test_a_flat_and_quiet_size_is_not_given_the_error_of_the_others(saved_fit, rl_rows):
    random = np.random.default_rng(0)
    rows = [
        row | {"loss": row["loss"] + (random.normal(0, 0.02) if row["params"] > 1e8 else 0)}
        for row in rl_rows(sizes=(2e7, 2e9, 4e9, 8e9))
    ]
    fit = saved_fit(rows, "rl-data")
    quiet, noisy = (posttrain.forecast(fit, at=[f"params={size}", "step=40"]) for size in ("20M", "8B"))
    assert width(quiet) < 0.015 < 0.06 < width(noisy)


def test_a_run_folder_is_no_fit_to_plan_from(tmp_path):
    with pytest.raises(UserError, match="Fit it first"):
        posttrain.plan(tmp_path, budget=1e18)
