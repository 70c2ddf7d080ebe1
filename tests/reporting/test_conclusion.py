import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from posttrain.reporting.outcomes import Outcome, conclude
from posttrain.reporting.page import Sources
from posttrain.reporting.runs import arms_of
from posttrain.reporting.sections import smoothed
from posttrain.runs.output import Manifest


def said_of(*folders):
    runs = Sources.read([str(each) for each in folders]).runs
    finding = conclude(arms_of(runs), {run.name: outcome for run in runs if (outcome := Outcome.of(run))})
    return finding.sentence, finding.evidence


def accuracies(before, after, step=10):
    """Each has an interval of 3 points below and 4 above, so two of them differ by ±5."""
    return [
        {"step": at, "eval_accuracy": value, "eval_interval": [value - 0.03, value + 0.04]}
        for at, value in ((0, before), (step, after))
    ]


@pytest.mark.parametrize(
    ("after", "sentence", "change"),
    [
        (0.5, "rose from 30.0% to 50.0%", "+20.0 points (90% interval +15.0 to +25.0)"),
        (0.2, "fell from 30.0% to 20.0%", "-10.0 points (90% interval -15.0 to -5.0)"),
        (
            0.34,
            "did not clearly change, going from 30.0% to 34.0%",
            "+4.0 points (90% interval -1.0 to +9.0)",
        ),
    ],
)
def test_a_change_is_claimed_only_beyond_its_interval(write_run, after, sentence, change):
    assert said_of(write_run("a", accuracies(0.3, after))) == (
        f"Held-out accuracy {sentence} in 10 steps.",
        f"The change is {change}.",
    )


def test_a_checkpoint_makes_the_interval_paired_and_a_damaged_one_is_passed_over(write_run):
    run = write_run("a", accuracies(0.3, 0.5))
    kept = {0: {"correct": [1] * 30 + [0] * 70}, 10: {"correct": [1] * 50 + [0] * 50}}
    (run / "checkpoints").mkdir()
    (run / "checkpoints" / "step-000011-00000000.safetensors").write_bytes(b"damaged")
    header = {"state": json.dumps({"evaluations": kept})}
    save_file({"w": np.zeros(1)}, run / "checkpoints" / "step-000010-00000000.safetensors", header)
    # Bonett and Price: 20/102 ± 1.645 × sqrt((22/102 − (20/102)²) / 102)
    assert (
        said_of(run)[1] == "The change is +20.0 points (90% paired interval +12.8 to +26.5), on 100 problems."
    )


def test_a_run_that_was_evaluated_only_at_its_start_is_judged_by_its_reward(write_run):
    lines = [{"step": at, "reward": 0.1 if at <= 5 else 0.7} for at in range(1, 11)]
    sentence, evidence = said_of(write_run("a", accuracies(0.3, 0)[:1] + lines, steps=50))
    assert sentence == "Training reward rose from 0.100 to 0.700 in 10 steps so far."
    assert "not held-out" in evidence


@pytest.mark.parametrize(("epoch", "ending"), [(1.0, "steps."), (0.8, "steps so far.")])
def test_fine_tuning_by_epochs(write_run, epoch, ending):
    lines = [{"step": 0, "eval_loss": 2.0}, {"step": 4, "eval_loss": 1.5, "epoch": epoch}]
    assert said_of(write_run("a", lines, command="sft", steps=None, epochs=1.0)) == (
        f"Held-out loss fell from 2.000 to 1.500 in 4 {ending}",
        "The change is -0.500, with no interval to tell it from noise.",
    )


@pytest.mark.parametrize(("second", "verdict"), [(0.4, "clearly ahead of"), (0.47, "but is within noise of")])
def test_runs_on_the_same_held_out_data_are_ranked(write_run, second, verdict):
    sentence, evidence = said_of(
        write_run("low", accuracies(0.3, 0.1), lr=1),
        write_run("high", accuracies(0.3, 0.5), lr=2),
        write_run("middle", accuracies(0.3, second, step=5), lr=3),
    )
    assert sentence == f"high has the best held-out accuracy, 50.0%, {verdict} middle at {second:.1%}."
    assert "single seed" in evidence and "different steps, from 5 to 10" in evidence


def test_runs_on_other_held_out_data_are_only_counted(write_run):
    runs = write_run("a", accuracies(0.3, 0.5)), write_run("b", accuracies(0.9, 0.91), held_out="easier")
    assert said_of(*runs)[0] == "Of 2 runs, 1 clearly improved and none got clearly worse."


def test_seeds_are_pooled(write_run):
    runs = [write_run(f"seed={seed}", accuracies(0.3, 0.4 + seed / 10), seed=seed) for seed in range(3)]
    # Student's t is 2.920 for three values, and their standard error is 0.1/√3.
    assert said_of(*runs)[0] == "Over 3 seeds, held-out accuracy ended at 50.0% (33.1% to 66.9%)."


def test_a_trial_is_judged_by_its_scores_and_paired_by_seed(write_run, tmp_path):
    for by, losses in {"random": [2.0, 3.0, 4.0], "ifd": [1.9, 2.8, 3.7]}.items():
        for seed, loss in enumerate(losses):
            lines = [{"step": 8, "eval_loss": loss}]
            write_run(f"trial/runs/{by}-{seed}", lines, command="sft", seed=seed, data=f"{by}-{seed}.jsonl")
    Manifest({}, {}, command="trial").write(tmp_path / "trial")
    assert said_of(tmp_path / "trial") == (
        "ifd (3 seeds) has the best held-out loss, 2.800, clearly ahead of random (3 seeds) at 3.000.",
        "The gap is -0.200 (90% interval -0.369 to -0.031), paired over 3 seeds.",
    )


def test_the_band_is_students_interval_of_the_five_steps_around():
    middle = smoothed({step: float(step) for step in range(1, 10)})[5]
    assert (middle.value, *middle.interval) == pytest.approx((5, 5 - 1.5074, 5 + 1.5074), abs=1e-4)
