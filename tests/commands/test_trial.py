import pytest

import posttrain
from posttrain import UserError
from posttrain.commands.trial import Arm, TrialResult
from posttrain.runs.jobs import JobOutcome, Runner
from tests import tiny


@pytest.fixture
def job(tiny_model, jsonl, tmp_path):
    """The longest rows are like the held-out one, and the rest are not."""
    rows = [{"prompt": f"q{n}", "completion": "ab" * 10 if n < 2 else str(n)} for n in range(40)]
    posttrain.score(model=tiny_model(), data=jsonl(rows), out=tmp_path / "scores", metrics="ifd")
    (tmp_path / "sft.toml").write_text("lr = 1e-2")
    held_out = jsonl([{"prompt": "z", "completion": "ab" * 8}], "held_out.jsonl")
    return {
        "folder": tmp_path / "scores",
        "eval_data": held_out,
        "out": tmp_path / "trial",
        "tokens": 50,
        "steps": 2,
        "sft": tmp_path / "sft.toml",
    }


@pytest.mark.slow
def test_a_trial_finds_the_rows_that_help_and_resumes(job, monkeypatch):
    result = posttrain.trial(**job, by="length", seeds=2, workers=2)
    assert [arm.by for arm in result.arms] == ["length", "random"]
    assert result.arms[0].eval_loss.value < result.eval_loss_before
    assert all(25 <= arm.tokens - arm.rows <= 50 for arm in result.arms)  # training adds an end token
    assert len(tiny.lines_of(job["out"] / "runs/length-1/metrics.jsonl")) == 2
    monkeypatch.delattr(Runner, "_start")
    assert posttrain.trial(**job, by="length", seeds=2) == result


def test_a_trial_is_judged_by_accuracy_and_says_when_it_is_too_small(job, monkeypatch):
    def finished(self, jobs):
        assert {(each.settings["match"], *each.settings["benchmark"]) for each in jobs} == {
            ("exact", str(job["eval_data"]))
        }
        rest = dict.fromkeys(
            ("tokens_seen", "grad_norm_median", "grad_norm_max", "loss_spikes", "eval_loss"), 1
        )
        rest |= {"rows": rows, "eval_loss_before": 2, "benchmarks_before": [{"accuracy": 0.4}]}
        results = (rest | {"benchmarks": [{"accuracy": each}]} for each in accuracies)
        return [JobOutcome(each.name, None, result) for each, result in zip(jobs, results, strict=True)]

    monkeypatch.setattr(Runner, "run", finished)
    for rows, accuracies, verdict in [  # noqa: B007  (`finished` reads them)
        (50, (0.5, 0.8, 0.5, 0.81), "Clearly better than random: length."),
        (50, (0.8, 0.5, 0.81, 0.5), "No score is clearly better than random.\n"),
        (50, (0.42, 0.5, 0.5, 0.42), "No score is clearly better than random. The trial is too small"),
        (5, (0.8, 0.5, 0.81, 0.5), "No score is clearly better than random. The budget is too small"),
    ]:
        result = posttrain.trial(**job, by="length", seeds=2, measure="accuracy", match="exact")
        assert str(result).startswith(verdict)
    assert [arm.by for arm in result.arms] == ["random", "length"]


@pytest.mark.slow
def test_a_trial_is_judged_by_a_reward_on_prompts_alone(job, jsonl, tmp_path):
    (tmp_path / "r.py").write_text("def f(completions, **_):\n    return [2.5] * len(completions)\n")
    job |= {"eval_data": jsonl([{"prompt": "z"}], "prompts.jsonl"), "reward": f"{tmp_path}/r.py:f"}
    result = posttrain.trial(**job, by="random", seeds=2, max_new_tokens=2)
    assert (result.before, result.arms[0].held_out.value) == (2.5, 2.5)


def test_faults_are_found_before_any_run(job):
    for changes, text, message in [
        ({"by": "reward"}, "", "no reward values"),
        ({"eval_data": "nowhere.jsonl"}, "", "no such file"),
        ({"measure": "reward"}, "", "needs a --reward"),
        ({"match": "exact"}, "", "need --measure accuracy"),
        ({}, "seed = 3", "which the trial sets"),
        ({}, "lr = -1", "--lr"),
    ]:
        job["sft"].write_text(text)
        with pytest.raises(UserError, match=message):
            posttrain.trial(**job | changes)
    assert not job["out"].exists()


def test_differences_from_random_are_paired_by_seed():
    def runs(*losses):
        rest = dict.fromkeys(("rows", "tokens_seen", "grad_norm_median", "grad_norm_max", "loss_spikes"), 1)
        return [rest | {"eval_loss": loss} for loss in losses]

    random = runs(2.0, 3.0, 4.0)
    arms = [
        Arm.of(by, own, random) for by, own in {"ifd": runs(1.9, 2.8, 3.7), "length": runs(1, 3, 4)}.items()
    ]
    assert arms[0].against_random.interval == pytest.approx(
        (-0.2 - 0.292 / 3**0.5, -0.2 + 0.292 / 3**0.5), abs=1e-4
    )
    assert str(TrialResult("out", 3, 5.0, arms, "loss", 5.0, None)).startswith(
        "Clearly better than random: ifd."
    )
