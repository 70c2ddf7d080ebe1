import json

import numpy as np
import pytest

import posttrain
from posttrain import UserError


def rising(step):
    return 1 - 0.8 * (step + 1) ** -0.15


def levelling(step):
    return 0.6 - 0.4 * np.exp(-step / 8)


@pytest.fixture
def run(tmp_path):
    """A folder as `posttrain rl` leaves it, with steps of 30 seconds."""

    def write(curve, steps=60, every=3, noise=0.003, field="eval_accuracy", config='eval_data = "d"'):
        random, lines = np.random.default_rng(0), []
        for step in range(steps + 1):
            lines.append(
                {"step": step} | ({"reward": rising(step), "loss": 0.0, "seconds": 30} if step else {})
            )
            lines[-1] |= {field: curve(step) + random.normal(0, noise)} if step % every == 0 else {}
        (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        (tmp_path / "config.toml").write_text(f'model = "m"\n{config}\n')
        return tmp_path

    return write


@pytest.mark.parametrize(("curve", "verdict"), [(rising, "improving"), (levelling, "flat")])
def test_the_law_that_suits_the_curve_forecasts_it(run, curve, verdict):
    outlook = posttrain.forecast(run(curve), at="step=150")
    assert (outlook.verdict, outlook.more_seconds) == (verdict, 90 * 30)
    assert outlook.value == outlook.accuracy == pytest.approx(curve(150), abs=0.015)
    assert outlook.interval[0] < curve(150) < outlook.interval[1]
    assert np.ptp(outlook.interval) < (0.04 if verdict == "flat" else 0.15)


def test_the_verdict_is_in_the_users_terms(run):
    flat = posttrain.forecast(run(levelling))
    assert 24 <= flat.flat_since <= 36 and flat.at == {"step": 120}
    assert str(flat).startswith(f"Held-out accuracy has been flat since step {flat.flat_since}.")
    assert "step 120, after 0:30:00 more, is 60." in str(flat)
    falling = posttrain.forecast(run(lambda step: 3 - 2 * rising(step), field="eval_loss"), at="hours=0.5")
    assert str(falling).startswith("Held-out loss is still falling.") and falling.at == {"step": 120}
    assert falling.value == pytest.approx(3 - 2 * rising(120), abs=0.03)
    overfitted = posttrain.forecast(run(lambda step: 1 + (step / 60 - 0.4) ** 2, field="eval_loss"))
    assert "training is now doing harm" in str(overfitted)


def test_a_gain_within_one_points_noise_is_not_called_flat(run):
    ramp = run(lambda step: min(step, 120) / 100, steps=300, every=1, noise=0.9, field="eval_reward")
    assert 70 <= posttrain.forecast(ramp, column="score=eval_reward").flat_since <= 150


def test_it_says_when_the_rate_decayed_or_the_step_is_past(jsonl):
    def advice(rate, **flags):
        lines = [{"step": n, "eval_accuracy": rising(n), "learning_rate": rate(n)} for n in range(1, 11)]
        return " ".join(posttrain.forecast(jsonl(lines), **flags).advice)

    assert advice(lambda step: min(step, 3) * 1e-5) == ""
    assert "learning rate fell" in advice(lambda step: (10 - step) * 1e-5)
    assert "already past that step" in advice(lambda step: 1e-5, at="step=5")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("separator", "mark"), [(",", "."), (";", ",")])
@pytest.mark.parametrize("fall", [0, 1])
def test_a_spreadsheets_rate_is_read_as_a_logs_is(tmp_path, fall, separator, mark, order):
    rows = [(n, rising(n), "linear", f"{(10 - fall * n) * 1e-5:.5f}") for n in range(1, 11)][::order]
    lines = [("step", "eval_accuracy", "kind of lr", "lr"), *rows]
    path = tmp_path / "log.csv"
    path.write_text("".join(separator.join(map(str, line)).replace(".", mark) + "\n" for line in lines))
    assert ("learning rate fell" in " ".join(posttrain.forecast(path).advice)) == bool(fall)


def test_a_tables_gap_is_left_out_with_a_warning(jsonl, caplog):
    rows = [{"step": step, "accuracy": rising(step)} for step in range(1, 11)]
    whole = posttrain.forecast(jsonl(rows))
    assert not caplog.text
    assert posttrain.forecast(jsonl([*rows, {"step": 11, "accuracy": "n/a"}])) == whole
    assert "Left out 1 row" in caplog.text


def test_one_run_of_a_wandb_export_is_chosen_by_its_name(tmp_path):
    lines = [f"{step},{rising(step)},{levelling(step)}" for step in range(0, 61, 3)]
    (export := tmp_path / "export.csv").write_text(
        "\n".join(["Step,lora - eval/accuracy,lora-big - eval/accuracy", *lines])
    )
    for group, curve in [("lora", rising), ("big", levelling)]:
        assert posttrain.forecast(export, group=group).now == pytest.approx(curve(60), abs=0.002)
    for group in (None, "lor", "other"):
        with pytest.raises(UserError, match=r"2 runs: lora, lora-big\. Name one with --group"):
            posttrain.forecast(export, group=group)


def test_a_reward_of_any_scale_leads_if_it_is_the_users_own(run):
    folder = run(lambda step: 100 * levelling(step) - 80, field="eval_reward", config='reward = ["r.py:f"]')
    outlook = posttrain.forecast(folder)
    assert (outlook.outcome, outlook.accuracy) == ("held-out reward", None)
    assert outlook.value == pytest.approx(-20, abs=0.5)


def test_a_noisy_or_short_run_is_told_the_flags_that_would_settle_it(run):
    noisy = posttrain.forecast(run(lambda step: 0.5, steps=48, every=8, noise=0.05))
    assert noisy.verdict == "unclear" and "--steps 96 --eval-every 4" in str(noisy)
    seldom = posttrain.forecast(run(rising, every=60))
    assert str(seldom).startswith("Training reward is still rising.") and "--eval-every 5" in str(seldom)
    with pytest.raises(UserError, match=r"measured 2 times.*--steps 27 --eval-every 2"):
        posttrain.forecast(run(rising, steps=3))
    with pytest.raises(UserError, match="has been 0 throughout"):
        posttrain.forecast(run(lambda step: 0, noise=0))


def test_what_is_asked_of_a_run_is_checked(run, tmp_path):
    with pytest.raises(UserError, match=str(tmp_path)):
        posttrain.forecast(tmp_path, at="step=9")
    for flags, message in [
        ({"at": "params=7B"}, "It takes step, hours"),
        ({"at": ["step=9", "hours=1"]}, "not both"),
        ({"pilot": "other"}, "--pilot is for a fit"),
        ({"column": "score=rewrad"}, "nearest is 'reward'"),
    ]:
        with pytest.raises(UserError, match=message):
            posttrain.forecast(run(rising), **flags)


def test_a_run_that_was_evaluated_often_ends_its_summary_and_report_with_it(tiny_model, jsonl, tmp_path):
    data = jsonl([{"prompt": "Say it", "completion": "it"}])
    job = {
        "model": tiny_model(),
        "data": data,
        "eval_data": data,
        "steps": 8,
        "lr": 1e-3,
        "schedule": "constant",
    }
    assert posttrain.sft(**job, out=tmp_path / "seldom").forecast is None
    result = posttrain.sft(**job, out=tmp_path / "run", eval_every=1)
    assert str(result).endswith(str(posttrain.forecast(tmp_path / "run")))
    assert result.forecast.value < result.eval_loss
    posttrain.report(tmp_path / "run", out=tmp_path / "report.html")
    assert "Held-out loss is still falling." in (tmp_path / "report.html").read_text()
