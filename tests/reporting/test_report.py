import json
import re
import subprocess
import sys

import pytest
from filelock import FileLock

import posttrain
from posttrain import UserError
from posttrain.cli import main
from posttrain.reporting.page import Sources
from posttrain.runs.output import Manifest

REWARDS = [{"step": 1, "reward": 0.25}, {"step": 2, "reward": 0.75}]
MARKUP = "<img src=x onerror=alert(1)>$\\bad{$"


def words_of(page):
    return " ".join(re.sub(r"<(svg|style|script)\b.*?</\1>|<.*?>", " ", page.read_text(), flags=re.S).split())


def test_a_real_run_is_reported_as_its_own_summary_has_it(tiny_model, jsonl, tmp_path):
    data = jsonl([{"question": f"{n} + 1 =", "answer": n + 1} for n in range(4)])
    sizes = {"steps": 1, "prompts_per_step": 2, "group_size": 2, "max_new_tokens": 12, "temperature": 50}
    run = posttrain.rl(
        model=tiny_model(), data=data, eval_data=data, out=tmp_path / "run", ignore_eos=True, **sizes
    )
    result = posttrain.report(run.out, out=tmp_path / "new" / "report.html")
    assert re.search(r"\(90% paired interval.*?\)", str(run))[0] in result.evidence
    assert (result.runs, result.samples, result.samples_shown, result.notes) == (["run"], 4, 4, [])
    page = tmp_path / "new" / "report.html"
    assert f"agreed exactly on the {run.mismatch_tokens} tokens" in words_of(page)
    stored = json.loads(re.search(r'application/json">(.*?)</script>', page.read_text())[1])
    logged = json.loads((tmp_path / "run" / "samples.jsonl").read_text().splitlines()[0])
    assert stored["samples"][0]["pieces"] == [[logged["response"], "garbled"]]  # uniform noise


def test_a_run_in_progress_is_read_and_left_alone(write_run, tmp_path, capfd):
    run = write_run("a", REWARDS, [{"step": 1}, {"step": 2}, {"step": 3}], steps=30)
    for log in ("metrics.jsonl", "samples.jsonl"):
        with (run / log).open("a") as file:
            file.write('{"step": 3, "rew')
    with FileLock(run / ".lock"):
        before = {path: path.read_bytes() for path in run.iterdir()}
        assert main(["report", str(run), "--out", str(tmp_path / "r.html"), "--json"]) == 0
        assert {path: path.read_bytes() for path in run.iterdir()} == before
    printed = json.loads(capfd.readouterr().out)
    assert printed["conclusion"] == "Training reward rose from 0.250 to 0.750 in 2 steps so far."
    assert (printed["samples"], printed["notes"]) == (2, ["a is unfinished: this shows it at step 2 of 30."])
    assert printed["notes"][0] in words_of(tmp_path / "r.html")


def test_what_has_not_begun_or_ended_is_noted(write_run, tmp_path):
    scoring, sweep = write_run("s", [], command="score"), write_run("w", [], command="sweep")
    (sweep / "jobs").mkdir()
    (sweep / "jobs" / "big.toml").touch()
    result = posttrain.report(write_run("a", []), scoring, sweep, out=tmp_path / "r.html")
    assert result.conclusion == "No training step has been recorded."
    assert result.notes == [
        f"These jobs of {sweep} have recorded nothing: big.",
        "a is unfinished: this shows it at step 0 of 9.",
        "s is left out, because its scoring is unfinished.",
    ]


def test_time_mismatch_and_warnings(write_run, tmp_path):
    step = {
        "reward": 1.0,
        "seconds": 40,
        "rollout_seconds": 10,
        "completion_tokens": 500,
        "skipped_updates": 1,
    }
    lines = [step | {"step": at, "mismatch_max": at / 100} for at in (1, 2, 3)]
    posttrain.report(write_run("a", lines), out=tmp_path / "r.html")
    words = words_of(tmp_path / "r.html")
    assert "The steps took 2 min 0 s: 25% sampling and 75% updating." in words
    assert "40.0 s a step" in words and "50 tokens a second" in words
    assert "differed by up to 0.03" in words and "a: skipped 3 updates" in words


def test_names_and_responses_stay_text(write_run, tmp_path):
    samples = [{"prompt": MARKUP, "response": "</script><script>alert(1)</script><!--\ud800"}]
    runs = [write_run(name, REWARDS, samples, data=name) for name in (MARKUP, "b")]
    posttrain.report(*runs, out=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "<img" not in page and "<!--\\" not in page and page.count("<script") == 2
    assert "&lt;img src=x onerror=alert(1)&gt;$\\bad{$" in page


def test_scores_are_compared_with_a_chart_for_each_projection(write_scores, tmp_path):
    sets = write_scores("plain", [10, 11, 12]), write_scores("rich", [20, 21, 22])
    result = posttrain.report(*sets, out=tmp_path / "r.html")
    assert result.conclusion == "Mean effective rank is highest in rich, at 21, and lowest in plain, at 11."
    assert result.evidence == "The gap is 10 (7.62 to 12.4)."  # √2 × 2.920 / √3 on each side
    assert (tmp_path / "r.html").read_text().count("<svg") == 8


def test_each_group_of_a_fit_gets_the_forecast_that_the_command_gives(jsonl, tmp_path, monkeypatch):
    monkeypatch.setattr("posttrain.scaling.fitting.DRAWS", 20)
    rows = [
        {
            "kind": kind,
            "params": 1e9,
            "samples": 100 * step,
            "loss": 0.8 * step**-0.5 + 0.001 * (-1) ** step,
        }
        for kind, steps in (("learns", 16), ("short", 4))
        for step in range(1, steps + 1)
    ]
    fit = tmp_path / "fit.json"
    posttrain.fit(source=jsonl(rows), law="rl-data", group="kind", out=fit)
    result = posttrain.report(fit, out=tmp_path / "r.html")
    assert result.fits == ["fit.json, learns", "fit.json, short"]
    value = float(re.search(r"a loss of (\S+) at params 1B, samples 6400\.", result.conclusion)[1])
    assert value == pytest.approx(0.8 / 64**0.5, abs=0.002)
    assert f"{posttrain.forecast(fit, group='learns', at='samples=6400').interval[1]:.4g}" in result.evidence
    assert "No forecast: 4 points are too few to test it" in words_of(tmp_path / "r.html")


def test_folders_of_runs_are_opened_and_names_tell_runs_apart(write_run, tmp_path):
    for name in ("all/x", "all/sweep/runs/x", "all/sweep/runs/y"):
        write_run(name, REWARDS)
    Manifest({}, {}, command="sweep").write(tmp_path / "all" / "sweep")
    (tmp_path / "all" / "notes.txt").touch()
    sources = Sources.read([str(tmp_path / "all"), str(tmp_path / "all" / "x")])
    assert [run.name for run in sources.runs] == ["runs/x", "y", "all/x"]
    assert sources.notes == [f"Left out of {tmp_path / 'all'}, being neither runs nor scores: notes.txt."]


@pytest.mark.parametrize(
    ("source", "out", "message"),
    [
        ("missing", "r.html", "missing does not exist"),
        ("empty", "r.html", "empty holds no run and no scores"),
        ("a/config.toml", "r.html", "config.toml is not a fit"),
        ("a", "a/metrics.jsonl", "must name a file that ends in .html"),
        ("a", "a/config.toml/r.html", "lies inside a file"),
        ("worded", "r.html", "metrics.jsonl, row 2: `reward` is unusable"),
        ("silent", "r.html", "samples.jsonl, row 1: `response` is unusable"),
    ],
)
def test_bad_input_is_named(write_run, tmp_path, source, out, message):
    (tmp_path / "empty").mkdir()
    write_run("a", [])
    write_run("worded", [REWARDS[0], {"step": 2, "reward": "high"}])
    write_run("silent", REWARDS, [{"response": None}])
    with pytest.raises(UserError, match=message):
        posttrain.report(tmp_path / source, out=tmp_path / out)
    assert not (tmp_path / "r.html").exists()


@pytest.mark.slow
def test_torch_is_never_imported(write_run, tmp_path):
    script = (
        "import sys, posttrain; posttrain.report(sys.argv[1], out=sys.argv[2]); print('torch' in sys.modules)"
    )
    run = write_run("a", [{"step": at, "eval_accuracy": 0.5} for at in (0, 1)])
    (run / "checkpoints").mkdir()
    (run / "checkpoints" / "step-000001-00000000.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    assert (
        subprocess.check_output([sys.executable, "-c", script, run, tmp_path / "r.html"], text=True)
        == "False\n"
    )
