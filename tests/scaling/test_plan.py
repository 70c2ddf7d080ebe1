import math

import pytest

import posttrain
from benchmarks.scaling.simulated import WORLDS
from posttrain import UserError


@pytest.fixture(scope="module")
def fit_of(saved_fit):
    fits = {}

    def fit(law, noise=0.0, percent=False):
        if (key := (law, noise, percent)) not in fits:
            columns = WORLDS[law].points(0, noise).columns
            if percent:
                columns["score"] *= 100
            rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
            fits[key] = saved_fit(rows, law)
        return fits[key]

    return fit


def chinchilla_optimum(budget, E, A, B, alpha, beta):
    """Equation 4 of Hoffmann et al. (2022)."""
    params = (alpha * A / (beta * B)) ** (1 / (alpha + beta)) * (budget / 6) ** (beta / (alpha + beta))
    return params, E + A / params**alpha + B / (budget / 6 / params) ** beta


def test_a_budget_and_its_target_give_the_compute_optimal_size(fit_of):
    params, loss = chinchilla_optimum(1e22, **WORLDS["chinchilla"].truth)
    for goal in ({"budget": 1e22}, {"target": loss}):
        best = posttrain.plan(fit=fit_of("chinchilla"), **goal).best
        assert (best.at["params"], best.flops, best.value) == pytest.approx((params, 1e22, loss), rel=0.01)


def test_noise_makes_the_size_and_the_cost_uncertain(fit_of):
    params, loss = chinchilla_optimum(1e22, **WORLDS["chinchilla"].truth)
    intervals = posttrain.plan(fit=fit_of("chinchilla", noise=1), target=loss).best.intervals
    assert 0.3 * params < intervals["params"][0] < params < intervals["params"][1] < 3 * params
    assert intervals["flops"][0] < 1e22 < intervals["flops"][1]


def test_the_three_way_split_gains_as_much_from_the_last_flop_on_each(fit_of):
    p = WORLDS["mllm-known-data"].truth
    size, pretraining, tuning = posttrain.plan(fit=fit_of("mllm-known-data"), budget="1e21").best.at.values()
    assert 6 * size * (pretraining + tuning) == pytest.approx(1e21)
    gains = [
        p["alpha"] * p["B"] / size ** (p["alpha"] + 1) / (pretraining + tuning),
        p["beta"] * p["C"] / pretraining ** (p["beta"] + 1) / size,
        p["gamma"] * p["E"] / tuning ** (p["gamma"] + 1) / size,
    ]
    assert [gain / gains[0] for gain in gains] == pytest.approx([1, 1, 1], rel=0.02)


def test_with_pre_training_paid_for_the_budget_goes_to_the_best_base(fit_of):
    world = WORLDS["mllm-known-data"]
    options = [setup | {"sft_tokens": 1e18 / 6 / setup["params"]} for setup in world.setups]
    plan = posttrain.plan(fit=fit_of("mllm-known-data"), budget=1e18, pretrained=True)
    assert plan.best.at == pytest.approx(max(options, key=world.mean))


def test_the_open_model_to_start_from_depends_on_the_budget(fit_of, tmp_path):
    models = tmp_path / "models.csv"
    models.write_text("model,size,base_inference,base_reasoning\nsmall,1B,70,60\nlarge,20B,70,60\n")
    for budget, name, size in ((1.3e17, "small", 1e9), (1e21, "large", 2e10)):
        best = posttrain.plan(fit=fit_of("mllm-open-model"), budget=budget, models=models).best
        at = {"params": size, "base_inference": 0.7, "base_reasoning": 0.6, "sft_tokens": budget / 6 / size}
        assert (best.name, best.chance) == (name, 1)
        assert best.value == pytest.approx(WORLDS["mllm-open-model"].mean(at), rel=1e-3)


def test_repeated_tokens_count_for_less(fit_of, caplog):
    best = posttrain.plan(fit=fit_of("chinchilla"), budget=6e20, at=["params=1B", "unique_tokens=1B"]).best
    effective = 1e9 * (1 + 15.39 * (1 - math.exp(-99 / 15.39)))
    assert best.value == pytest.approx(
        WORLDS["chinchilla"].mean({"params": 1e9, "tokens": effective}), rel=1e-4
    )
    assert "100 times over" in caplog.text


def test_our_own_runs_give_steps_hours_and_reuse(tmp_path, write_run, rl_loss):
    for size in (1, 2, 4):
        write_run(tmp_path / "runs" / str(size), size * 10**9, problems=40)
    posttrain.fit(source=tmp_path / "runs", law="rl-data", out=(fit := tmp_path / "fit.json"))
    plan = posttrain.plan(fit=fit, budget=6 * 4e9 * 6400 * 90)
    best = plan.best
    assert (best.name, best.steps, plan.warnings) == ("4B", 90, ())
    assert (best.hours, best.reuse, best.value) == pytest.approx((1, 18, rl_loss(4e9, 64 * 90)))
    assert [(other.name, other.steps) for other in plan.others] == [("2B", 180), ("1B", 360)]

    longer = posttrain.plan(fit=fit, target=rl_loss(4e9, 64 * 150))
    assert (longer.best.name, longer.best.steps) == ("4B", pytest.approx(150, abs=1))
    assert "30 times over" in longer.warnings[0]
    assert not posttrain.plan(fit=fit, target=rl_loss(4e9, 64 * 150), problems=1000).warnings
    assert posttrain.plan(fit=fit, budget=6 * 8e9 * 6400 * 45, at="params=8B").best.hours == pytest.approx(1)


def test_an_assumed_length_is_said_and_can_be_given(rl_fit):
    assert "assume 1,000 tokens a sample" in posttrain.plan(fit=rl_fit(), budget=1e17).warnings[0]
    plan = posttrain.plan(fit=rl_fit(), budget=6 * 2e9 * 500 * 256, tokens_per_sample=500)
    assert (plan.left_out, plan.warnings) == (("4B", "8B"), ())


@pytest.mark.parametrize("percent", [False, True])
def test_a_target_is_a_fraction_or_a_percentage_whichever_the_table_held(fit_of, percent):
    for target in (0.45, 45, "45%"):  # half-way from the start to the ceiling
        best = posttrain.plan(fit=fit_of("rl-sigmoid", percent=percent), target=target).best
        assert best.flops == pytest.approx(2e19, rel=0.01)


def test_a_log_that_counts_only_steps_gives_steps_and_no_costs(saved_fit):
    fit = saved_fit([{"step": step, "score": 0.8 / (1 + 10 / step)} for step in range(1, 21)], "rl-sigmoid")
    best = posttrain.plan(fit=fit, target=0.6).best
    assert (best.steps, best.flops) == (30, None)
    with pytest.raises(UserError, match="knows no costs"):
        posttrain.plan(fit=fit, budget=1e20)


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        ({"target": 0.9}, r"out of reach.*gives 0\.7"),
        ({"target": 250}, "between 0 and 1"),
        ({"budget": 1}, "less training than was ever measured"),
        ({"budget": "lots"}, "not a number"),
        ({"budget": 1e20, "target": 0.5}, "either --budget"),
        ({}, "either --budget"),
    ],
)
def test_goals_that_cannot_be_planned_for(fit_of, goal, message):
    with pytest.raises(UserError, match=message):
        posttrain.plan(fit=fit_of("rl-sigmoid"), **goal)


def test_a_percentage_as_the_target_of_an_error_rate_is_spelt_out(rl_fit, caplog):
    assert "a loss of 0.55" in str(posttrain.plan(rl_fit(), target="55%"))
    assert "For an accuracy of 55.0%, give --target 0.45." in caplog.text
