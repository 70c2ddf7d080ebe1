import pytest

import posttrain
from benchmarks.scaling import published
from benchmarks.scaling.__main__ import main


@pytest.mark.parametrize(
    ("where", "k_max", "n0"),
    [((), 0.13996, 13.0e9), ("params<=32B", 0.1631, 16.95e9), ("step<=25", 0.1348, 11.52e9)],
)
def test_the_constants_of_the_rl_study(shared_data, where, k_max, n0):
    fitted = posttrain.fit(
        source=shared_data / "scaling" / published.RL, law="rl-data", where=where
    ).parameters
    assert (fitted["k_max"].value, fitted["n0"].value) == pytest.approx((k_max, n0), rel=0.005)
    if not where:
        intercepts = [each.value for name, each in fitted.items() if name.startswith("E_")]
        assert intercepts == pytest.approx([0.0040, 0.0309, 0.0477, 0.0713, 0.1146, 0.1535, 0.1849], abs=5e-4)


def test_small_models_forecast_the_largest_within_two_percent(shared_data, tmp_path):
    source, fit = shared_data / "scaling" / published.OVERTRAINING, tmp_path / "fit.json"
    posttrain.fit(source=source, law="overtraining", where=["params<1B", "dataset=rw_original"], out=fit)
    forecast = posttrain.forecast(fit=fit, at=["params=6889410560", "tokens=137788211200"])
    assert forecast.value == pytest.approx(2.45472, rel=0.02)


@pytest.mark.slow
def test_the_study_runs_and_resumes(shared_data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(published, "TASKS", ["gigaword"])
    (tmp_path / "speed.md").write_text("measured earlier")
    assert main(["--data", str(shared_data / "scaling"), "--trials", "1", "--out", str(tmp_path)]) == 0
    report = capsys.readouterr().out
    assert all(
        part in report
        for part in ("measured earlier", "| gigaword |", "145 base models", "`fine-tuning` | 8")
    )
