from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks import backward, distillation, error_tokens, format_share, race, tbpo, trials
from benchmarks.alignment.__main__ import main


@pytest.mark.slow
def test_the_alignment_study_reports_every_arm_and_resumes(tiny_model, tmp_path, capsys, monkeypatch):
    sizes = ["--seeds", "2", "--steps", "1", "--rows", "2", "--lrs", "1e-3", "--workers", "1"]
    command = ["--model", tiny_model(), "--out", str(tmp_path), *sizes]
    assert main(command) == 0
    table = capsys.readouterr().out
    mismatch = {
        cells[1].strip(): cells[5].strip() for line in table.splitlines()[3:7] for cells in [line.split("|")]
    }
    assert {arm for arm, largest in mismatch.items() if largest != "0"} == {
        "Unaligned",
        "Unaligned, truncated IS",
    }
    assert (tmp_path / "calibration.posttrain").exists()
    assert (tmp_path / "alignment.png").stat().st_size > 0

    monkeypatch.setattr(trials, "_run", None)
    assert main(command) == 0
    assert capsys.readouterr().out == table


@pytest.fixture
def data(jsonl, sums, monkeypatch):
    """The alignment study's test starts real processes. The others are spared their imports."""
    monkeypatch.setattr(trials, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    problems = str(jsonl([{"question": question, "answer": answer} for question, answer in sums]))
    return ["--data", problems, "--eval-data", problems]


@pytest.mark.slow
def test_the_distillation_study_stops_each_arm_when_its_time_is_up(tiny_model, data, tmp_path, capsys):
    models = ["--model", tiny_model(), "--teacher", tiny_model("qwen3")]
    command = [*models, *data, "--out", str(tmp_path / "study"), "--minutes", "1e-6", "--max-new-tokens", "4"]
    for _ in range(2):
        assert distillation.main(command) == 0
        rows = [line.split(" | ")[:2] for line in capsys.readouterr().out.splitlines()[2:5]]
        assert rows == [["| Before training", "0"], ["| `rl`", "1"], ["| `distill`", "1"]]


@pytest.mark.slow
def test_the_tbpo_study_compares_each_objective(tiny_model, data, tmp_path, capsys):
    sizes = ["--seeds", "2", "--steps", "1", "--rows", "2", "--max-new-tokens", "4"]
    assert tbpo.main(["--model", tiny_model(chat=True), "--out", str(tmp_path), *sizes]) == 0
    labels = [line.split("|")[1].strip() for line in capsys.readouterr().out.splitlines() if line]
    assert labels[2:6] == ["Before training", "TBPO", "GRPO", "GSPO"]
    assert labels[-2:] == ["TBPO − GRPO", "TBPO − GSPO"]


@pytest.mark.slow
def test_the_backward_study_pairs_each_pass_with_the_exact_one(tiny_model, data, tmp_path, capsys):
    sizes = ["--seeds", "2", "--steps", "1", "--rows", "2", "--arms", "sampled"]
    assert backward.main(["--model", tiny_model(), "--out", str(tmp_path), *sizes]) == 0
    rows = [[cell.strip() for cell in line.split("|")] for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(row[1], "±" in row[3]) for row in rows] == [("`fp32`", False), ("`sampled`", True)]


def test_a_story_is_rewarded_for_its_words_and_its_length():
    stories = [[{"role": "assistant", "content": "Whales sang. A swagon passed."}]] * 2
    assert tbpo.story_reward(stories, [[0] * 300, [0] * 64], [["whale", "wagon"]] * 2) == [0.5, 0.125]


def test_intervals_are_students():
    assert trials.with_interval(np.array([1.0, 2.0, 3.0])) == f"2.0 ± {2.920 / 3**0.5:.1f}"


def test_the_error_token_study_finds_noise(tiny_model, tmp_path, capsys):
    sizes = ["--limit", "2", "--max-new-tokens", "12", "--temperature", "50"]
    assert (
        error_tokens.main(
            ["--model", tiny_model(), "--data", "builtin:arithmetic", "--out", str(tmp_path), *sizes]
        )
        == 0
    )
    assert capsys.readouterr().out.count("4 of 4 | 100.0% |") == 5


@pytest.mark.slow
def test_the_race_runs_both_trainers_and_resumes(tiny_model, tmp_path, capfd, monkeypatch):
    pytest.importorskip("trl")
    command = ["--model", tiny_model(), "--out", str(tmp_path), "--steps=2", "--points=2", "--rows=2"]
    command += ["--seeds=2"]
    assert race.main(command) == 0
    rows = capfd.readouterr().out.splitlines()[-2:]
    assert [line.split(" | ")[:2] for line in rows] == [["| posttrain", "2"], ["| TRL", "2"]]
    assert (tmp_path / "race.png").stat().st_size > 0

    monkeypatch.setattr(race, "ours", None)
    monkeypatch.setattr(race, "in_own_process", None)
    assert race.main(command) == 0
    assert capfd.readouterr().out.splitlines()[-2:] == rows


def test_the_race_averages_its_seeds(monkeypatch):
    def one_seed(*arguments):
        return [race.Point(0, 0, 0.25), race.Point(4, 10 + 20 * arguments[-1], 0.5 + arguments[-1] / 2)]

    monkeypatch.setattr(race, "one_seed", one_seed)
    assert race.ours(Namespace(seeds=2), "python", "posttrain", 4) == [(0, 0, 0.25), (4, 20, 0.75)]


def test_the_race_reads_a_time_off_the_curve():
    curve = [race.Point(0, 0, 0.1), race.Point(4, 10, 0.3), race.Point(8, 30, 0.5), race.Point(12, 50, 0.2)]
    assert [race.seconds_to(each, curve) for each in (0.1, 0.4, 0.6)] == [0, pytest.approx(20), None]


def test_a_gain_that_is_only_form_vanishes_under_the_lenient_grader():
    def responses(text, correct):
        return [{"response": text, "answer": "1,200", "correct": correct, "finish_reason": "stop"}] * 2

    after = responses("It is 1200.", True)
    for text, gain in (("So 1,200 in 3 days.", "+0.0"), ("It is 1200. No, 3.", "+100.0")):
        assert gain in format_share.compare(responses(text, False), after).splitlines()[-1]
