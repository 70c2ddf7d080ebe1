import json
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

import posttrain
from benchmarks.scaling import recovery
from benchmarks.scaling.simulated import WORLDS
from posttrain import UserError
from posttrain.cli import main
from posttrain.scaling import fitting
from posttrain.scaling.fitting import backtest
from posttrain.scaling.laws import LAWS, law_named
from posttrain.scaling.plot import draw
from posttrain.scaling.points import Points
from posttrain.scaling.result import read_fit
from posttrain.scaling.solver import Solver


def solve(name, points, seed=0):
    solver = Solver(law := law_named(name, points.columns), points)
    return law.published(solver.parameters(solver.best(seed)))


@pytest.mark.parametrize("law", LAWS)
def test_every_law_recovers_its_parameters_without_noise(law):
    truth = WORLDS[law].truth
    found = solve(law, WORLDS[law].points(0, noise=0))
    assert {name: found[name] for name in truth} == pytest.approx(truth, rel=1e-4)


@pytest.mark.parametrize("law", LAWS)
def test_the_fit_is_the_same_wherever_the_search_starts(law):
    points = WORLDS[law].points(1)
    assert solve(law, points, seed=1) == pytest.approx(solve(law, points, seed=2), rel=1e-3)


def test_the_order_of_the_rows_changes_nothing(saved_fit, rl_fit, rl_rows):
    assert saved_fit(rl_rows()[::-1], "rl-data").read_text() == rl_fit().read_text()


def test_an_outlier_does_not_move_the_huber_fit():
    points = WORLDS["chinchilla"].points(0, noise=0)
    points["loss"][5] *= 1.5
    assert solve("chinchilla", points) == pytest.approx(WORLDS["chinchilla"].truth, rel=0.03)


def test_a_forecast_of_no_loss_has_a_finite_error():
    errors = law_named("fine-tuning").error(np.array([0.0, np.e]), np.ones(2))
    assert errors == pytest.approx([np.log(1e-12), 1])


def test_a_ceiling_stays_within_what_a_score_can_be():
    flops = np.arange(1.0, 21)
    rising = Points({"flops": flops, "score": 0.04 * flops}, np.zeros(20), (0, 1))
    assert solve("rl-sigmoid", rising)["ceiling"] == pytest.approx(1)


def test_repeating_each_checkpoint_does_not_narrow_the_intervals():
    """Copies add no information. Resampling points one by one would halve the width."""
    law, points = law_named("rl-sigmoid"), WORLDS["rl-sigmoid"].points(0)
    once, four_times = (
        np.ptp(fitting.fit_law(law, Points.joined([points] * copies)).parameters["midpoint"].interval)
        for copies in (1, 4)
    )
    assert four_times > 0.75 * once


@pytest.mark.slow
@pytest.mark.parametrize("law", ["rl-data", "rl-sigmoid"])
def test_intervals_cover_the_truth_under_correlated_noise(law, monkeypatch):
    monkeypatch.setattr(fitting, "DRAWS", 60)
    covered = float(recovery.coverage(WORLDS[law], trials=40)["Covered"].rstrip("%"))
    assert 78 <= covered <= 99  # 90, give or take what 40 trials allow


def test_the_back_test_holds_out_late_steps_and_the_largest_size():
    params, samples = np.repeat([1e9, 2e9, 4e9], 8), np.tile(np.arange(1.0, 9), 3)
    loss = (params / 1e9) ** -0.2 * samples**-0.1 * np.where(samples > 4, 0.9, 1)
    tested = backtest(
        law_named("rl-data"), Points({"params": params, "samples": samples, "loss": loss}, params)
    )
    late = samples > 4
    assert (tested.steps.points, tested.size.points, tested.size.reach) == (12, 8, pytest.approx(2))
    assert tested.steps.bias == pytest.approx(np.mean(loss[late] / 9), rel=0.01)
    assert tested.steps.naive_error == pytest.approx(np.mean(loss[samples == 4]) - np.mean(loss[late]))
    assert tested.size.naive_error == pytest.approx(np.mean(loss[8:16] - loss[16:]))


def test_a_fit_states_efficiency_by_size_and_where_it_saturates(tmp_path, write_run):
    for size in (1, 2, 6):
        write_run(tmp_path / f"run{size}", size * 10**9)
    fit = posttrain.fit(source=tmp_path, law="rl-data")
    for found, slope in zip(fit.efficiency, (0.2 / 3, 0.1, 0.15), strict=True):
        assert (found.law, found.per_sample, found.per_flop) == pytest.approx([slope] * 3)
    assert "half of its limit at 2B and 90% at 18B. 6B has 75%" in str(fit)


def test_runs_that_differ_in_reuse_are_compared(tmp_path, write_run, rl_loss):
    write_run(tmp_path / "once", 10**9, problems=320)
    write_run(tmp_path / "often", 10**9, problems=16)
    loss = f"{rl_loss(1e9, 2560):.3f}"
    assert f"{loss} at 1×, {loss} at 20×" in posttrain.fit(source=tmp_path, law="rl-data").findings[0]


def test_one_size_cannot_identify_how_efficiency_grows(rl_fit):
    one, four = read_fit(str(rl_fit(sizes=(2e9,)))), read_fit(str(rl_fit()))
    assert "cannot identify k_max, n0" in one.warnings[0]
    assert one.efficiency[0].law == pytest.approx(0.1, rel=0.03)
    assert one.backtest.size is None
    assert all(parameter.identified for parameter in four.parameters.values())
    assert not four.warnings


def test_one_amount_of_pre_training_leaves_the_other_exponents_identified():
    points = WORLDS["mllm-known-data"].points(0, noise=0.1)
    fit = fitting.fit_law(law_named("mllm-known-data"), points.where(points["pretrain_tokens"] == 1e10))
    assert {name for name, each in fit.parameters.items() if not each.identified} == {"A", "C", "beta"}


def test_too_few_points_and_a_flat_line_are_refused(saved_fit, rl_rows):
    with pytest.raises(UserError, match=r"Too few data.*--eval-every.*--column score=reward"):
        saved_fit(rl_rows(steps=1), "rl-data")
    with pytest.raises(UserError, match="The loss is 1 throughout"):
        saved_fit([row | {"loss": 1} for row in rl_rows()], "rl-data")


def test_groups_stand_side_by_side(tmp_path, write_table, rl_rows, capfd):
    rows = [row | {"kind": "base"} for row in rl_rows(noise=0)]
    rows += [row | {"kind": "$chat_$", "loss": row["loss"] ** 2} for row in rl_rows(noise=0)]
    source = write_table(tmp_path / "runs.csv", [*rows, rows[0] | {"kind": "lone"}])
    out, plot = tmp_path / "fit.json", tmp_path / "new" / "fit.svg"
    assert main(["fit", str(source), "--law=rl-data", "--group=kind", f"--out={out}", f"--plot={plot}"]) == 0
    printed, warned = capfd.readouterr()
    assert "k_max 0.2 (0.2 to 0.2) 0.4 (0.4 to 0.4)" in " ".join(printed.split())
    assert "lone: Too few data" in warned
    assert "$chat_$" in plot.read_text()
    assert read_fit(str(out), "$chat_$").parameters["k_max"].value == pytest.approx(0.4)
    with pytest.raises(UserError, match="Give --group: base"):
        read_fit(str(out))


def test_the_plot_has_every_point_with_those_held_out_marked(rl_fit):
    (axes,) = draw({"runs": read_fit(str(rl_fit()))}).axes
    marked = [
        (line.get_marker(), line.get_markerfacecolor() == "none")
        for line in axes.lines
        for _ in line.get_xdata()
    ]
    assert [marked.count(kind) for kind in (("o", False), ("o", True), ("x", False))] == [30, 30, 20]
    assert len(axes.collections) == 4


def test_a_source_is_never_overwritten(tmp_path, write_table, rl_rows):
    source = write_table(tmp_path / "runs.csv", rl_rows())
    with pytest.raises(UserError, match="one of the sources"):
        posttrain.fit(source=source, law="rl-data", out=source)


@pytest.mark.parametrize("ending", ["png", pytest.param("pdf", marks=pytest.mark.slow)])
def test_only_an_earlier_fit_or_plot_is_replaced(tmp_path, write_table, rl_rows, ending):
    job = {"source": write_table(tmp_path / "runs.csv", rl_rows(steps=8)), "law": "rl-data"}
    ours = {"out": tmp_path / "fit.json", "plot": tmp_path / f"fit.{ending}"}
    ours["out"].touch()
    posttrain.fit(**job, **ours)
    posttrain.fit(**job | {"law": "fine-tuning"}, **ours)
    assert read_fit(str(ours["out"])).law == "fine-tuning"

    theirs = {"out": tmp_path / "notes.json", "plot": tmp_path / f"figure.{ending}"}
    theirs["out"].write_text('{"format": 1, "step": 1}')
    Figure().savefig(theirs["plot"])
    for name, path in theirs.items():
        before = path.read_bytes()
        with pytest.raises(UserError, match=f"--{name} .* exists, and is not a"):
            posttrain.fit(**job, **{name: path})
        assert path.read_bytes() == before
    with pytest.raises(UserError, match="other files of this command"):
        posttrain.fit(**job, out=tmp_path / f"new.{ending}", plot=tmp_path / f"new.{ending}")


def test_the_three_commands_run_without_torch_and_help_without_scipy(tmp_path, write_table, rl_rows):
    rows = rl_rows()
    write_table(tmp_path / "a.csv", rows[:40]), write_table(tmp_path / "b.csv", rows[40:])
    script = """
import sys
from posttrain.cli import main
for command in ("fit", "forecast", "plan"):
    main([command, "--help"])
assert "scipy" not in sys.modules
main("fit a.csv b.csv --law rl-data --out fit.json --json".split())
main("forecast fit.json --at params=8B --at samples=1e4 --json".split())
main("plan fit.json --budget 1e17 --json".split())
assert "torch" not in sys.modules
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    fit, forecast, plan = map(json.loads, done.stdout.splitlines()[-3:])
    assert fit == json.loads((tmp_path / "fit.json").read_text())
    assert (fit["law"], fit["points"], round(fit["r2"], 2)) == ("rl-data", 80, 1)
    assert fit["parameters"]["n0"]["value"] == pytest.approx(2e9, rel=0.1)
    assert forecast["interval"][0] < forecast["value"] < forecast["interval"][1]
    assert plan["best"]["flops"] == 1e17


def test_a_reward_given_as_the_loss_is_warned_of_in_the_fit_and_in_its_plans(saved_fit, rl_rows, caplog):
    fit = saved_fit([row | {"loss": 1 - row["loss"]} for row in rl_rows(sizes=(2e9,))], "rl-data")
    assert "gets worse with training" in read_fit(str(fit)).warnings[0]
    caplog.clear()
    posttrain.plan(fit, target=0.9)
    assert "--column score=NAME" in caplog.text
    assert "The target is met from the least training" in caplog.text


def test_unlike_runs_in_one_fit_are_warned_of(saved_fit):
    rows = [
        {"run": run, "flops": step, "score": level + step / 1000}
        for run, level in (("low", 0.2), ("high", 0.8))
        for step in range(1, 9)
    ]
    assert "--group run" in read_fit(str(saved_fit(rows, "rl-sigmoid"))).warnings[0]
